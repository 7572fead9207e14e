//! Threads for jobs that may block. tokio's would outlive a broker that shares the application's runtime.

use parking_lot::{Mutex, MutexGuard};
use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::{JoinHandle, Thread};
use std::time::{Duration, Instant};

/// A thread that is idle for this long ends, since the allocator keeps freed memory for each thread.
const IDLE_TIME_MAX: Duration = Duration::from_secs(10);

type Job = Box<dyn FnOnce() + Send>;

pub(super) struct Threads {
    name: &'static str,
    count_max: usize,
    idle_time_max: Duration,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    threads: Vec<JoinHandle<()>>,
    /// How many of those still take jobs.
    working: usize,
    /// The last to finish is the first to be woken, since its memory is still in the processor's cache.
    idle: Vec<Thread>,
    is_stopping: bool,
}

impl Threads {
    pub fn new(name: &'static str, count_max: usize) -> Self {
        Self { name, count_max, idle_time_max: IDLE_TIME_MAX, state: Arc::default() }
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
        } else if state.working < self.count_max {
            state.threads.retain(|thread| !thread.is_finished());
            let (shared, idle_time_max) = (self.state.clone(), self.idle_time_max);
            match std::thread::Builder::new().name(self.name.into()).spawn(move || work(&shared, idle_time_max)) {
                Ok(thread) => {
                    state.threads.push(thread);
                    state.working += 1;
                }
                Err(error) => assert!(state.working > 0, "cannot start a thread: {error}"),
            }
        }
        Ok(())
    }

    pub async fn join(&self) {
        for thread in self.stop() {
            // Joining at once could block the caller's runtime for as long as a job takes.
            while !thread.is_finished() {
                tokio::time::sleep(Duration::from_millis(1)).await;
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

fn work(shared: &Mutex<State>, idle_time_max: Duration) {
    let (mut state, myself, mut idle_since) = (shared.lock(), std::thread::current(), None);
    loop {
        if let Some(job) = state.jobs.pop_front() {
            // The actor that waits for the job learns of a panic, since its answer is dropped.
            MutexGuard::unlocked(&mut state, || drop(std::panic::catch_unwind(std::panic::AssertUnwindSafe(job))));
            idle_since = None;
        } else if let Some(left) = idle_time_max.checked_sub(idle_since.get_or_insert_with(Instant::now).elapsed())
            && !state.is_stopping
        {
            state.idle.push(myself.clone());
            MutexGuard::unlocked(&mut state, || std::thread::park_timeout(left));
            // A thread may also wake for no reason.
            state.idle.retain(|idle| idle.id() != myself.id());
        } else {
            state.working -= 1;
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_idle_thread_ends_and_a_later_job_gets_a_new_one() {
        let mut threads = Threads::new("test", 1);
        threads.idle_time_max = Duration::from_millis(1);
        let run_until_idle = || {
            let (sender, receiver) = std::sync::mpsc::channel();
            assert!(threads.run(Box::new(move || sender.send(std::thread::current().id()).unwrap())).is_ok());
            while !threads.state.lock().threads.iter().all(JoinHandle::is_finished) {
                std::thread::yield_now();
            }
            receiver.try_recv().unwrap()
        };
        assert_ne!(run_until_idle(), run_until_idle());
        assert_eq!(threads.state.lock().threads.len(), 1);
    }
}
