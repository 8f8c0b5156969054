fn main() -> std::process::ExitCode {
    holdfast_common::process::main(holdfast_cloud::cli::execute)
}
