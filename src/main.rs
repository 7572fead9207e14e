fn main() -> std::process::ExitCode {
    lockstep::Cli::new().run()
}
