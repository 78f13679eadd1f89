// What GCC 14's code calls in libstdc++, but manylinux_2_28's libstdc++ does not have.
// When auditwheel finds the wheel's symbols too recent, `nm -Du` names the one to add here.

#include <cxxabi.h>

#include <exception>
#include <new>
#include <sstream>
#include <string>

template std::ostringstream::basic_ostringstream();
template std::string std::ostringstream::str() const&;
template std::string std::ostringstream::str() &&;
template std::string std::stringbuf::str() const&;
template std::string std::stringbuf::str() &&;
template void std::string::_M_replace_cold(char*, size_t, const char*, size_t, size_t);

void std::__throw_bad_array_new_length() { throw std::bad_array_new_length(); }

extern "C" void __cxa_call_terminate(void* exception) noexcept {
  if (exception) abi::__cxa_begin_catch(exception);
  std::terminate();
}
