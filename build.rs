//! Compiles the C++ shim in `torch_ops/` against the libtorch that `torch-sys` found.

use std::{env, path::PathBuf};

fn main() {
    let libtorch = PathBuf::from(env::var("DEP_TCH_LIBTORCH_LIB").expect("set by torch-sys"));
    let abi = env::var("LIBTORCH_CXX11_ABI").unwrap_or_else(|_| "1".into());
    println!("cargo:rerun-if-changed=torch_ops");
    cc::Build::new()
        .cpp(true)
        .std("c++20")
        .flag("-isystem")
        .flag(libtorch.with_file_name("include"))
        .define("_GLIBCXX_USE_CXX11_ABI", abi.as_str())
        // Without it, some headers include those of all operators, which doubles the time.
        .define("AT_PER_OPERATOR_HEADERS", None)
        .files(
            ["derivatives", "pair_function", "register", "rules", "services"]
                .map(|it| format!("torch_ops/{it}.cpp")),
        )
        // Nothing refers to the static initialiser that registers the operators.
        .link_lib_modifier("+whole-archive")
        .compile("torch_ops");
}
