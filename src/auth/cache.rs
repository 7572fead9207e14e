//! Remembers a back end's answers for a short time, and bounds how many questions it is asked at once and for how long.

use super::unavailable;
use lockstep_actors::plugin::Access;
use lockstep_actors::{AuthBackend, BoxFuture, Refusal};
use lockstep_protocol::peer::External;
use parking_lot::Mutex;
use ring::hmac;
use std::collections::HashMap;
use std::time::Duration;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};

/// This includes the wait for a turn, and leaves a client's handshake time to say why it failed.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
const QUESTIONS_AT_ONCE: usize = 32;
/// Past this many answers of one kind, all are forgotten.
const ANSWERS_MAX: usize = 100_000;

/// Answers by a keyed hash of the question, so that no password is kept.
struct Answers<T> {
    known: Mutex<HashMap<Vec<u8>, (Instant, T)>>,
    /// Each kind of question has its own turns, so that a flood of logins holds up nobody who has logged in.
    turns: Semaphore,
}

impl<T> Default for Answers<T> {
    fn default() -> Self {
        Self { known: Mutex::default(), turns: Semaphore::new(QUESTIONS_AT_ONCE) }
    }
}

pub(super) struct Cached<B> {
    backend: B,
    ttl: Duration,
    key: hmac::Key,
    /// Only logins that were accepted, so that a new password works at once.
    logins: Answers<(String, External)>,
    accesses: Answers<bool>,
}

impl<B: AuthBackend> Cached<B> {
    pub fn new(backend: B, ttl: Duration) -> Self {
        let key = hmac::Key::new(hmac::HMAC_SHA256, uuid::Uuid::new_v4().as_bytes());
        let (logins, accesses) = Default::default();
        Self { backend, ttl, key, logins, accesses }
    }

    async fn answer<T: Clone>(
        &self,
        answers: &Answers<T>,
        question: String,
        ask: BoxFuture<'_, Result<T, Refusal>>,
    ) -> Result<T, Refusal> {
        let key = hmac::sign(&self.key, question.as_bytes()).as_ref().to_vec();
        if let Some((_, answer)) = answers.known.lock().get(&key).filter(|(given, _)| given.elapsed() < self.ttl) {
            return Ok(answer.clone());
        }
        let in_turn = async {
            let _turn = answers.turns.acquire().await;
            ask.await
        };
        let late = |_| unavailable(self.name(), format!("it has not answered within {ANSWER_TIMEOUT:?}"));
        let answer = timeout(ANSWER_TIMEOUT, in_turn).await.map_err(late)??;
        let mut answers = answers.known.lock();
        if answers.len() >= ANSWERS_MAX {
            answers.clear();
        }
        answers.insert(key, (Instant::now(), answer.clone()));
        Ok(answer)
    }
}

impl<B: AuthBackend> AuthBackend for Cached<B> {
    fn name(&self) -> &'static str {
        self.backend.name()
    }

    fn authenticate<'a>(
        &'a self,
        user: &'a str,
        password: &'a [u8],
    ) -> BoxFuture<'a, Result<(String, External), Refusal>> {
        Box::pin(self.answer(&self.logins, format!("{user:?} {password:?}"), self.backend.authenticate(user, password)))
    }

    fn allows<'a>(
        &'a self,
        access: &'a Access,
        tags: &'a [String],
        is_topic: bool,
    ) -> BoxFuture<'a, Result<bool, Refusal>> {
        let who = (access.user(), tags, access.remote().map(|remote| remote.ip()), access.virtual_host());
        let what = (access.resource(), access.permission(), is_topic.then(|| access.routing_key()));
        Box::pin(self.answer(&self.accesses, format!("{who:?} {what:?}"), self.backend.allows(access, tags, is_topic)))
    }
}
