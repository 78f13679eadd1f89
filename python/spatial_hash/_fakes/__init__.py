"""The shapes and dtypes of the operators' results, for torch.compile and torch.export."""

from .. import _library as _library
from . import containers as containers
from . import hashmap as hashmap
from . import search as search
from . import spatial_table as spatial_table
