fn main() -> std::process::ExitCode {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    holdfast_common::process::resolve_without_modules();
    holdfast_common::process::main(holdfast_edge::cli::execute)
}
