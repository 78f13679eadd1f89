//! The C interface between Rust and the shim. `torch_ops/abi.h` is its other half.

use std::ffi::c_void;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Result, anyhow, bail, ensure};
use tch::{Device, Kind, TchError, Tensor};
use torch_sys::C_tensor;

use super::call::{Call, Operator, Value};
use crate::cpu::OutOfMemory;

/// Borrowed UTF-8.
#[repr(C)]
#[derive(Clone, Copy)]
struct Text {
    data: *const u8,
    length: usize,
}

impl Text {
    fn new(text: &str) -> Self {
        Self { data: text.as_ptr(), length: text.len() }
    }

    /// # Safety
    /// The bytes must be UTF-8 and live for `'a`.
    unsafe fn borrow<'a>(self) -> &'a str {
        // SAFETY: the caller's promise.
        unsafe { std::str::from_utf8_unchecked(std::slice::from_raw_parts(self.data, self.length)) }
    }
}

#[repr(i32)]
#[derive(Clone, Copy)]
#[expect(dead_code, reason = "only the shim constructs these")]
enum ArgumentType {
    None,
    Tensor,
    Int,
    Float,
    Bool,
    Str,
    IntList,
    FloatList,
}

#[repr(C)]
struct Argument {
    name: Text,
    kind: ArgumentType,
    integer: i64,
    real: f64,
    data: *const c_void,
}

impl Argument {
    fn name(&self) -> &str {
        // SAFETY: the name is an ASCII identifier in the schema, which outlives the call.
        unsafe { self.name.borrow() }
    }

    fn value(&self) -> Value<'_> {
        match self.kind {
            ArgumentType::None => Value::None,
            ArgumentType::Tensor => {
                // SAFETY: the shim points `data` at a live `at::Tensor`; this is a new handle on it.
                Value::Tensor(unsafe { Tensor::clone_from_ptr(self.data as _) })
            }
            ArgumentType::Int => Value::Int(self.integer),
            ArgumentType::Float => Value::Float(self.real),
            ArgumentType::Bool => Value::Bool(self.integer != 0),
            ArgumentType::Str => Value::Str(self.elements()),
            ArgumentType::IntList => Value::IntList(self.elements()),
            ArgumentType::FloatList => Value::FloatList(self.elements()),
        }
    }

    fn elements<T>(&self) -> &[T] {
        if self.integer == 0 {
            return &[];
        }
        // SAFETY: `value` picks `T` by `kind`, and the shim keeps `integer` of them for the call.
        unsafe { std::slice::from_raw_parts(self.data.cast(), self.integer as usize) }
    }
}

#[repr(C)]
pub struct OperatorInfo {
    schema: Text,
    waits: bool,
}

impl From<&'static Operator> for OperatorInfo {
    fn from(operator: &'static Operator) -> Self {
        Self { schema: Text::new(operator.schema), waits: operator.waits }
    }
}

#[repr(i32)]
enum Failure {
    Runtime = 1,
    OutOfMemory,
    Index,
}

/// An error that Python sees as an `IndexError`.
#[derive(Debug)]
pub struct IndexError(pub anyhow::Error);

impl fmt::Display for IndexError {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl std::error::Error for IndexError {}

/// All that validation asks of a tensor, fetched in one call.
#[repr(C)]
pub(super) struct Description {
    pub data: *mut u8,
    shape: *const i64,
    rank: usize,
    pub element_count: usize,
    pub element_bytes: usize,
    dtype_name: Text,
    dtype: i32,
    device: i32,
    pub contiguous: bool,
    pub is_unique: bool,
}

impl Description {
    pub fn of(tensor: &Tensor) -> Self {
        // SAFETY: the pointer is a live `at::Tensor`.
        unsafe { spatial_hash_describe(tensor.as_ptr()) }
    }

    pub fn shape_of(tensor: &Tensor) -> &[i64] {
        let Self { shape, rank, .. } = Self::of(tensor);
        // SAFETY: the extents lie in the tensor, and no operator reshapes a tensor in place.
        unsafe { std::slice::from_raw_parts(shape, rank) }
    }

    pub fn dtype_name(&self) -> &'static str {
        // SAFETY: the shim keeps the ASCII names in a static.
        unsafe { self.dtype_name.borrow() }
    }

    /// As tch does, this reports any other device as `Mps`.
    pub fn device(&self) -> Device {
        match self.device {
            -1 => Device::Cpu,
            index => usize::try_from(index).map_or(Device::Mps, Device::Cuda),
        }
    }
}

/// A new, uninitialised tensor from torch's allocator.
pub fn empty(shape: &[usize], kind: Kind, device: Device) -> Result<Tensor> {
    // The codes of torch's `ScalarType`.
    let dtype = match kind {
        Kind::Uint8 => 0,
        Kind::Int8 => 1,
        Kind::Int16 => 2,
        Kind::Int => 3,
        Kind::Int64 => 4,
        Kind::Half => 5,
        Kind::Float => 6,
        Kind::Double => 7,
        Kind::Bool => 11,
        Kind::BFloat16 => 15,
        _ => bail!("internal error: cannot allocate {kind:?}"),
    };
    allocate(shape, dtype, kind.elt_size_in_bytes(), device)
}

/// As `empty`, with the dtype of another tensor, which need not have a `Kind`.
pub fn empty_as(shape: &[usize], like: &Tensor, device: Device) -> Result<Tensor> {
    let Description { dtype, element_bytes, .. } = Description::of(like);
    allocate(shape, dtype, element_bytes, device)
}

fn allocate(shape: &[usize], dtype: i32, element_bytes: usize, device: Device) -> Result<Tensor> {
    let device = match device {
        Device::Cpu => {
            let bytes = shape.iter().copied().fold(element_bytes, usize::saturating_mul);
            crate::cpu::ensure_room(bytes)?;
            -1
        }
        Device::Cuda(index) => index as i32,
        _ => bail!("tensors must be on the CPU or on a CUDA device"),
    };
    let mut error = Text::new("");
    // SAFETY: the shim reads `shape.len()` extents, and a `usize` is as wide as an `int64_t`.
    let tensor =
        unsafe { spatial_hash_empty(shape.as_ptr(), shape.len(), dtype, device, &mut error) };
    if tensor.is_null() {
        // SAFETY: torch's messages are UTF-8, and this one lasts until the thread's next call.
        return Err(TchError::Torch(unsafe { error.borrow() }.into()).into());
    }
    // SAFETY: the shim made the tensor with `new`, and tch's drop runs `delete`.
    let tensor = unsafe { Tensor::from_ptr(tensor) };
    if device < 0 {
        crate::cpu::prefer_huge_pages(super::TensorExt::addresses(&tensor));
    }
    Ok(tensor)
}

/// Fills a tensor with a real number. Where tch's own call fails it panics: see [`super::number`].
pub fn fill(tensor: &mut Tensor, value: &Value) -> Result<()> {
    let (is_integer, integer, real) = match *value {
        Value::Int(integer) => (true, integer, 0.0),
        Value::Bool(flag) => (true, flag.into(), 0.0),
        Value::Float(real) => (false, 0, real),
        _ => bail!("expected a real number"),
    };
    let mut error = Text::new("");
    // SAFETY: the pointer is a live `at::Tensor`.
    if unsafe { spatial_hash_fill(tensor.as_ptr(), is_integer, integer, real, &mut error) } {
        return Ok(());
    }
    // SAFETY: as in `empty`.
    Err(TchError::Torch(unsafe { error.borrow() }.into()).into())
}

/// For a wait that torch does not see: warns or fails as `torch.cuda.set_sync_debug_mode` asks.
pub fn announce_wait() -> Result<()> {
    let mut error = Text::new("");
    if spatial_hash_announce_wait(&mut error) {
        return Ok(());
    }
    // SAFETY: as in `empty`.
    Err(TchError::Torch(unsafe { error.borrow() }.into()).into())
}

unsafe extern "C" {
    fn spatial_hash_reply_tensor(reply: *mut c_void, tensor: *const C_tensor);
    fn spatial_hash_reply_failure(reply: *mut c_void, failure: Failure, message: Text);
    fn spatial_hash_describe(tensor: *const C_tensor) -> Description;
    fn spatial_hash_empty(
        shape: *const usize,
        rank: usize,
        dtype: i32,
        device: i32,
        error: &mut Text,
    ) -> *mut C_tensor;
    fn spatial_hash_fill(
        tensor: *const C_tensor,
        is_integer: bool,
        integer: i64,
        real: f64,
        error: &mut Text,
    ) -> bool;
    safe fn spatial_hash_current_stream(device: i32, stream: &mut *mut c_void) -> bool;
    safe fn spatial_hash_announce_wait(error: &mut Text) -> bool;
    safe fn spatial_hash_is_deterministic() -> bool;
}

/// Whether `torch.use_deterministic_algorithms` is on.
pub fn is_deterministic() -> bool {
    spatial_hash_is_deterministic()
}

/// The `CUstream` that torch uses on this thread for a CUDA device.
pub fn current_stream(device: usize) -> Result<*mut c_void> {
    let mut stream = std::ptr::null_mut();
    ensure!(
        spatial_hash_current_stream(device as i32, &mut stream),
        "torch has no stream for cuda:{device}"
    );
    Ok(stream)
}

/// Defines the entry points through which the shim finds and calls these groups of operators.
macro_rules! export_operators {
    ($groups:expr) => {
        fn operator(index: usize) -> Option<&'static $crate::torch::Operator> {
            $groups.iter().copied().flatten().nth(index)
        }

        #[unsafe(no_mangle)]
        extern "C" fn spatial_hash_operator_info(
            index: usize,
            info: &mut $crate::torch::OperatorInfo,
        ) -> bool {
            // The shim asks for each operator once, as the library loads.
            if index == 0 {
                $crate::cpu::count_forks();
                $crate::cpu::end_threads_before_forks();
            }
            operator(index).map(|operator| *info = operator.into()).is_some()
        }

        #[unsafe(no_mangle)]
        extern "C" fn spatial_hash_call(index: usize, request: &$crate::torch::Request) {
            if let Some(operator) = operator(index) {
                request.answer(operator);
            }
        }
    };
}
pub(crate) use export_operators;

/// One call from the shim, which alone can make one.
#[repr(C)]
pub struct Request {
    arguments: *const Argument,
    count: usize,
    reply: *mut c_void,
}

impl Request {
    pub fn answer(&self, operator: &Operator) {
        let Self { arguments, count, reply } = *self;
        // SAFETY: the shim passes a vector's elements, which it leaves alone during the call.
        let arguments = unsafe { std::slice::from_raw_parts(arguments, count) };
        let run = || {
            let named = arguments.iter().map(|argument| (argument.name(), argument.value()));
            (operator.run)(&Call::new(named.collect()))
        };
        match catch_panic(run) {
            Ok(tensors) => {
                for tensor in &tensors {
                    // SAFETY: `reply` is the shim's own, and it copies the live tensor's handle.
                    unsafe { spatial_hash_reply_tensor(reply, tensor.as_ptr()) };
                }
            }
            Err(error) => {
                let (failure, message) = describe(operator, &error);
                // SAFETY: `reply` is the shim's own, and it copies the text.
                unsafe { spatial_hash_reply_failure(reply, failure, Text::new(&message)) };
            }
        }
    }
}

/// A panic that left `extern "C"` would abort the process.
fn catch_panic<T>(run: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|panic| {
        if let Some(OutOfMemory { bytes }) = panic.downcast_ref() {
            let message = format!("out of memory: tried to allocate {bytes} bytes on the host");
            return Err(TchError::Torch(message).into());
        }
        let message = panic.downcast_ref::<String>().map(String::as_str);
        let message = message.or(panic.downcast_ref::<&str>().copied());
        Err(anyhow!("internal error: {}", message.unwrap_or("a panic with no message")))
    })
}

fn describe(operator: &Operator, error: &anyhow::Error) -> (Failure, String) {
    let mut message = format!("{}: {error:#}", operator.name());
    // tch keeps only the text of torch's exceptions, C++ stack included, and loses their type.
    if let Some(stack) = message.find("\nException raised from ") {
        message.truncate(stack);
    }
    let out_of_memory = matches!(
        error.downcast_ref(),
        Some(TchError::Torch(text))
            if text.contains("out of memory") || text.contains("can't allocate memory")
    );
    let failure = match (out_of_memory, error.is::<IndexError>()) {
        (true, _) => Failure::OutOfMemory,
        (_, true) => Failure::Index,
        _ => Failure::Runtime,
    };
    (failure, message.replace("Internal torch error: ", ""))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_panic_becomes_an_error_with_its_message() {
        let error = super::catch_panic::<()>(|| panic!("row {} is lost", 7)).unwrap_err();
        assert_eq!(error.to_string(), "internal error: row 7 is lost");
    }
}
