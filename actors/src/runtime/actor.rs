//! A thin layer over ractor, in which an actor is its state and gets its address before it starts.

use ractor::{Actor, ActorCell, ActorId, ActorProcessingErr, ActorRef, ActorRuntime, SupervisionEvent};
use std::marker::PhantomData;
use std::time::Duration;

pub(crate) trait Behaviour: Send + Sized + 'static {
    type Message: Send + 'static;

    fn handle(&mut self, message: Self::Message) -> impl Future<Output = ()> + Send;

    /// Called when a child or a monitored actor is gone, ahead of the mailbox.
    fn on_exit(&mut self, _exit: Exit) {}
}

pub(crate) struct Exit {
    pub actor: ActorId,
    /// Why the actor crashed, unless it stopped of its own accord.
    pub crash: Option<String>,
}

pub(crate) struct Address<M>(ActorRef<M>);

impl<M> Clone for Address<M> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<M> std::ops::Deref for Address<M> {
    type Target = ActorCell;

    fn deref(&self) -> &ActorCell {
        &self.0
    }
}

impl<M: Send + 'static> Address<M> {
    /// Sends a message. One to a dead actor is dropped, since its death is dealt with by whoever watches it.
    pub fn send(&self, message: M) {
        let _ = self.0.cast(message);
    }

    pub fn send_after(&self, delay: Duration, message: M) {
        self.send_when(tokio::time::sleep(delay), message);
    }

    pub fn send_when(&self, event: impl Future<Output = ()> + Send + 'static, message: M) {
        let address = self.clone();
        tokio::spawn(async move {
            tokio::select! {
                biased;
                () = event => address.send(message),
                _ = address.wait(None) => {}
            }
        });
    }
}

/// Starts an actor. Messages may be sent to it at once.
pub(crate) fn spawn<B: Behaviour>(
    parent: Option<&ActorCell>,
    build: impl FnOnce(Address<B::Message>) -> B + Send + 'static,
) -> Address<B::Message> {
    let (shell, build) = (Shell::<B>(PhantomData), Box::new(build));
    let spawned = match parent {
        Some(parent) => ActorRuntime::spawn_linked_instant(None, shell, build, parent.clone()),
        None => ActorRuntime::spawn_instant(None, shell, build),
    };
    Address(spawned.expect("only a name can be refused, and it has none").0)
}

/// Starts an actor whose life is one future, as suits one that waits on a socket and not on its mailbox.
pub(crate) fn spawn_task(parent: &ActorCell, task: impl Future<Output = ()> + Send + 'static) -> ActorCell {
    let actor = spawn(Some(parent), Task);
    actor.send(Box::pin(task));
    ActorCell::clone(&actor)
}

/// An actor that runs a task for as long as this is held. It then stops, which unlike a kill is no crash.
pub(crate) struct OwnedTask {
    pub cell: ActorCell,
    _held: tokio::sync::oneshot::Sender<()>,
}

impl OwnedTask {
    /// The actor outlives its task, since the owner would take an earlier exit for a crash.
    pub fn spawn(parent: &ActorCell, task: impl Future<Output = ()> + Send + 'static) -> Self {
        let (_held, mut dropped) = tokio::sync::oneshot::channel();
        let run = async move {
            tokio::select! {
                biased;
                _ = &mut dropped => {},
                () = task => drop(dropped.await),
            }
        };
        Self { cell: spawn_task(parent, run), _held }
    }
}

/// Kills an actor and its descendants in the order of their starts, where ractor would go by hash order.
pub fn kill_tree(actor: &ActorCell) {
    family(actor).iter().for_each(ActorCell::kill);
}

/// An actor and its descendants, each before its children.
pub fn family(actor: &ActorCell) -> Vec<ActorCell> {
    let mut children = actor.get_children();
    children.sort_by_key(ActorCell::get_id);
    std::iter::once(actor.clone()).chain(children.iter().flat_map(family)).collect()
}

struct Task(Address<super::BoxFuture<'static, ()>>);

impl Behaviour for Task {
    type Message = super::BoxFuture<'static, ()>;

    async fn handle(&mut self, task: Self::Message) {
        task.await;
        self.0.stop(None);
    }
}

struct Shell<B>(PhantomData<fn() -> B>);

type Build<B> = Box<dyn FnOnce(Address<<B as Behaviour>::Message>) -> B + Send>;

struct Life<B: Behaviour> {
    build: Option<Build<B>>,
    state: Option<B>,
}

type Handled<T = ()> = Result<T, ActorProcessingErr>;

impl<B: Behaviour> Actor for Shell<B> {
    type Msg = B::Message;
    type State = Life<B>;
    type Arguments = Build<B>;

    async fn pre_start(&self, _: ActorRef<B::Message>, build: Build<B>) -> Handled<Life<B>> {
        Ok(Life { build: Some(build), state: None })
    }

    /// Builds the state here, since a supervisor would not hear of a panic in `pre_start`.
    async fn post_start(&self, myself: ActorRef<B::Message>, life: &mut Life<B>) -> Handled {
        life.state = life.build.take().map(|build| build(Address(myself)));
        Ok(())
    }

    async fn handle(&self, _: ActorRef<B::Message>, message: B::Message, life: &mut Life<B>) -> Handled {
        life.state.as_mut().ok_or("it was never built")?.handle(message).await;
        Ok(())
    }

    async fn handle_supervisor_evt(
        &self,
        _: ActorRef<B::Message>,
        event: SupervisionEvent,
        life: &mut Life<B>,
    ) -> Handled {
        let (actor, crash) = match event {
            SupervisionEvent::ActorTerminated(actor, _, reason) => (actor, reason.filter(|reason| reason != "Drained")),
            SupervisionEvent::ActorFailed(actor, error) => (actor, Some(error.to_string())),
            _ => return Ok(()),
        };
        life.state.as_mut().ok_or("it was never built")?.on_exit(Exit { actor: actor.get_id(), crash });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tokio::sync::oneshot;

    struct Parent(Option<oneshot::Sender<Option<String>>>);

    impl Behaviour for Parent {
        type Message = ();

        async fn handle(&mut self, (): ()) {}

        fn on_exit(&mut self, exit: Exit) {
            self.0.take().unwrap().send(exit.crash).unwrap();
        }
    }

    #[tokio::test]
    async fn a_parent_hears_of_a_child_that_panics_while_it_is_built() {
        let (sender, heard) = oneshot::channel();
        let parent = spawn(None, |_| Parent(Some(sender)));
        spawn::<Parent>(Some(&parent), |_| panic!("too early"));
        let crash = tokio::time::timeout(Duration::from_secs(60), heard).await.unwrap().unwrap();
        assert!(crash.unwrap().contains("too early"));
    }
}
