//! What the nodes log, with the virtual time and the node. It is kept for the tests to read, and printed on request.

use super::traces;
use std::cell::{Cell, RefCell};
use std::fmt::Debug;
use std::sync::{LazyLock, Once};
use tracing::{Event, Level, Subscriber, field::Field};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::{Layer, layer::Context, prelude::*};

static IS_PRINTED: LazyLock<bool> = LazyLock::new(|| std::env::var_os("SIM_LOG").is_some());

thread_local! {
    static LINES: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
    static FAILED_AUDIT: Cell<Option<String>> = const { Cell::new(None) };
    static SPEAKER: Cell<(u64, Option<usize>)> = const { Cell::new((0, None)) };
}

struct Recorder;

impl<S: Subscriber> Layer<S> for Recorder {
    fn on_event(&self, event: &Event, _: Context<S>) {
        if *event.metadata().level() == Level::TRACE {
            return traces::record(event);
        }
        event.record(&mut |_: &Field, message: &dyn Debug| note(format_args!("{message:?}")));
    }
}

pub fn begin() {
    static SUBSCRIBER: Once = Once::new();
    SUBSCRIBER.call_once(|| {
        let level = std::env::var("SIM_LOG").is_ok_and(|level| level == "debug").then_some(LevelFilter::DEBUG);
        let filter = Targets::new()
            .with_target("lockstep", level.unwrap_or(LevelFilter::INFO))
            .with_target(traces::TARGET, Level::TRACE);
        tracing_subscriber::registry().with(filter).with(Recorder).init();
    });
    LINES.take();
    FAILED_AUDIT.take();
    traces::take();
    speak_as(0, None);
}

pub fn speak_as(now: u64, host: Option<usize>) {
    SPEAKER.set((now, host));
}

pub fn note(text: std::fmt::Arguments) {
    let (now, host) = SPEAKER.get();
    let line = format!("{now:>6} {} {text}", host.map_or("--".into(), |host| format!("n{host}")));
    if *IS_PRINTED {
        println!("{line}");
    }
    if line.contains("fails its audit") {
        FAILED_AUDIT.set(Some(line.clone()));
    }
    LINES.with_borrow_mut(|lines| lines.push(line));
}

pub fn assert_no_failed_audit() {
    assert_eq!(FAILED_AUDIT.take(), None);
}

pub fn lines() -> Vec<String> {
    LINES.with_borrow(Vec::clone)
}

pub fn count(text: &str) -> usize {
    LINES.with_borrow(|lines| lines.iter().filter(|line| line.contains(text)).count())
}
