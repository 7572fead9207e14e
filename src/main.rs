/// glibc's allocator keeps most of what a burst has freed, and the memory alarm would stay on for it.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

fn main() -> std::process::ExitCode {
    lockstep::Cli::new().run()
}
