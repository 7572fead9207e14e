//! A supervisor would hide an actor's panic. Here one fails the run, unless it was injected.

use std::cell::RefCell;
use std::sync::Once;

pub const INJECTED: &str = "an injected panic";

thread_local!(static UNEXPECTED: RefCell<Option<String>> = const { RefCell::new(None) });

pub fn watch() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            // redb panics on some damage, which the store catches and treats as such.
            let is_redb = panic.location().is_some_and(|location| location.file().contains("/redb-"));
            if !matches!(panic.payload_as_str(), Some(INJECTED | "a planted bug")) && !is_redb {
                UNEXPECTED.with_borrow_mut(|first| _ = first.get_or_insert(panic.to_string()));
                report(panic);
            }
        }));
    });
    UNEXPECTED.take();
}

pub fn assert_none() {
    if let Some(panic) = UNEXPECTED.take() {
        panic!("an actor {panic}");
    }
}
