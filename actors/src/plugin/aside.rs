//! Polls a plugin's code on a thread that the broker can do without, so that code that blocks holds up only its plugin.

use crate::runtime::Budget;
use crate::shared::hooks::THREADS_MAX;
use crate::{BoxFuture, Platform};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use tokio::sync::{Notify, oneshot};

#[derive(Default)]
struct Wakeup(Notify);

impl Wake for Wakeup {
    fn wake(self: Arc<Self>) {
        self.0.notify_one();
    }
}

/// Runs the future on the plugins' threads. A panic comes back as an error.
pub(super) async fn aside<T: Send + 'static>(
    platform: &dyn Platform,
    threads: &Budget,
    mut future: BoxFuture<'static, super::Result<T>>,
) -> super::Result<T> {
    let wakeup = Arc::<Wakeup>::default();
    loop {
        let (waker, runtime) = (Waker::from(wakeup.clone()), tokio::runtime::Handle::current());
        if !threads.has_room() {
            return Err(format!("{THREADS_MAX} threads are still blocked in its code").into());
        }
        let ((sender, polled), thread) = (oneshot::channel(), threads.take(1));
        platform.run_plugin(Box::new(move || {
            let _entered = runtime.enter();
            let result = catch_unwind(AssertUnwindSafe(|| future.as_mut().poll(&mut Context::from_waker(&waker))));
            drop(thread);
            let _ = sender.send((future, result));
        }));
        future = match polled.await.map_err(|_| "there is no thread to run it")? {
            (future, Ok(Poll::Pending)) => future,
            (_, Ok(Poll::Ready(result))) => return result,
            (_, Err(panic)) => {
                let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
                return Err(format!("it panicked: {}", text.unwrap_or("?")).into());
            }
        };
        wakeup.0.notified().await;
    }
}
