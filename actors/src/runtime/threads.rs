//! Threads for jobs that may block. tokio's would outlive a broker that shares the application's runtime.

use parking_lot::{Mutex, MutexGuard};
use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::{JoinHandle, Thread};

type Job = Box<dyn FnOnce() + Send>;

pub(super) struct Threads {
    name: &'static str,
    count_max: usize,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    threads: Vec<JoinHandle<()>>,
    /// The last to finish is the first to be woken, since its memory is still in the processor's cache.
    idle: Vec<Thread>,
    is_stopping: bool,
}

impl Threads {
    pub fn new(name: &'static str, count_max: usize) -> Self {
        Self { name, count_max, state: Arc::default() }
    }

    /// Queues a job, or returns it if the threads have been stopped.
    pub fn run(&self, job: Job) -> Result<(), Job> {
        let mut state = self.state.lock();
        if state.is_stopping {
            return Err(job);
        }
        state.jobs.push_back(job);
        if let Some(idle) = state.idle.pop() {
            drop(state);
            idle.unpark();
        } else if state.threads.len() < self.count_max {
            let shared = self.state.clone();
            match std::thread::Builder::new().name(self.name.into()).spawn(move || work(&shared)) {
                Ok(thread) => state.threads.push(thread),
                Err(error) => assert!(!state.threads.is_empty(), "cannot start a thread: {error}"),
            }
        }
        Ok(())
    }

    pub async fn join(&self) {
        for thread in self.stop() {
            // Joining at once could block the caller's runtime for as long as a job takes.
            while !thread.is_finished() {
                tokio::time::sleep(std::time::Duration::from_millis(1)).await;
            }
            let _ = thread.join();
        }
    }

    /// Tells the threads to end once they have done the jobs that are left.
    fn stop(&self) -> Vec<JoinHandle<()>> {
        let mut state = self.state.lock();
        state.is_stopping = true;
        state.idle.drain(..).for_each(|idle| idle.unpark());
        std::mem::take(&mut state.threads)
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.stop();
    }
}

fn work(shared: &Mutex<State>) {
    let (mut state, myself) = (shared.lock(), std::thread::current());
    loop {
        if let Some(job) = state.jobs.pop_front() {
            // The actor that waits for the job learns of a panic, since its answer is dropped.
            MutexGuard::unlocked(&mut state, || drop(std::panic::catch_unwind(std::panic::AssertUnwindSafe(job))));
        } else if state.is_stopping {
            return;
        } else {
            state.idle.push(myself.clone());
            MutexGuard::unlocked(&mut state, std::thread::park);
            // A thread may also wake for no reason.
            state.idle.retain(|idle| idle.id() != myself.id());
        }
    }
}
