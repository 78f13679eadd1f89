"""The shapes and dtypes of the operators' results, for torch.compile and torch.export."""

from .. import _library as _library
from . import containers as containers
from . import first_within as first_within
from . import hashmap as hashmap
from . import nearest_rows as nearest_rows
from . import pair_function as pair_function
from . import pair_gradients as pair_gradients
from . import periodic as periodic
from . import sampling as sampling
from . import search as search
from . import segments as segments
from . import spatial_table as spatial_table
from . import voxelize as voxelize
