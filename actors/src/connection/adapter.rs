//! The interface between the connection driver and a protocol's adapter.
//!
//! An adapter is a state machine from bytes and events to bytes and requests. It does no I/O, waits for nothing, and
//! knows nothing of Raft or the machine, so a test can drive it with bytes alone.

use crate::auth::Rights;
use crate::channel::{Client, Login, Requests, Unfinished};
use crate::runtime::Guard;
use crate::shared::context::Place;
use crate::shared::replica::Majority;
use lockstep_protocol::channel::{Event, Label};
use lockstep_protocol::log::Counted;
use lockstep_protocol::message::Properties;
use lockstep_protocol::peer::{ConnectionFacts, ConnectionReport, Status};
use lockstep_protocol::wire::amqp10::management::Nodes;
use lockstep_protocol::{Cause, Fault, Name};
use std::sync::Arc;
use std::time::Duration;

pub(super) trait Adapter: Send + Sized {
    /// Why the broker closes a connection, in the protocol's own codes.
    type Error: From<Fault> + std::fmt::Display + Send;
    type Handshake: Handshake<Self::Error>;

    /// The cause that a client is given when its user is deleted or loses the virtual host.
    const RIGHTS_LOST: Cause;

    /// Adds what the protocol and the client's properties ask of its channels.
    fn complete(login: Login, facts: &ConnectionFacts) -> Login;
    fn heartbeats(facts: &ConnectionFacts) -> Heartbeats;
    /// How the connection ends when the client has been silent for too long.
    fn silence(facts: &ConnectionFacts) -> End<Self::Error>;

    fn new(io: Io) -> Self;
    fn io(&mut self) -> &mut Io;

    /// Takes frames off the front of `input`. Returns what the next frame waits for, if it has to wait.
    fn take_input(&mut self, input: &mut &[u8]) -> Result<Option<Wait>, End<Self::Error>>;
    /// Writes an event to the output. The guard is to be dropped once that has reached the socket.
    fn take_event(&mut self, channel: u16, event: Event, guard: Option<Guard>) -> Result<(), End<Self::Error>>;
    /// Handles the end of a channel, which has closed or has failed with this fault.
    fn end_channel(&mut self, channel: u16, fault: Option<(Fault, Label)>) -> Result<(), End<Self::Error>>;
    /// Acts on a possible change of the user's rights, the alarms or the replica's majority.
    fn review(&mut self);
    /// [`Io::new_secret`] has been accepted.
    fn accept_secret(&mut self) {}
    /// The time that was asked for with [`Io::wakes_after`] has passed.
    fn wake(&mut self) {}
    /// Turns what has been gathered into [`Io::calls`]. It is called before each wait.
    fn flush(&mut self) -> Result<(), End<Self::Error>>;
    fn describe(&self, report: &mut ConnectionReport, with_channels: bool);

    /// Writes the broker's close, or with no error its answer to the client's. With no close the broker just hangs up.
    fn put_close(error: Option<&Self::Error>, facts: &ConnectionFacts, out: &mut Vec<u8>);
    /// Discards input after the broker's close. Returns whether the client has answered it, so that the socket may go.
    fn skip_to_close(input: &mut &[u8], _out: &mut Vec<u8>) -> bool {
        *input = &[];
        false
    }
}

/// A protocol from its header until the client has said who it is and which virtual host it wants.
pub(super) trait Handshake<E>: Send + Sized {
    fn begin(identity: &Identity, facts: &ConnectionFacts, out: &mut Vec<u8>) -> Self;
    /// Takes frames off the front of `input`, and notes in `facts` what they settle.
    fn advance(&mut self, input: &mut &[u8], facts: &mut ConnectionFacts, out: &mut Vec<u8>) -> Result<Need, End<E>>;
    fn take_login(
        &mut self,
        verdict: Result<(), Fault>,
        facts: &ConnectionFacts,
        out: &mut Vec<u8>,
    ) -> Result<(), End<E>>;
    /// Answers the client's open. The node that serves the virtual host does this, which need not be the client's.
    fn put_open(identity: &Identity, facts: &ConnectionFacts, is_accepted: bool, out: &mut Vec<u8>);
    fn refusal_to_open(fault: Fault) -> E;
}

/// What a handshake needs in order to go on.
#[derive(Debug, PartialEq)]
pub(super) enum Need {
    Input,
    /// A verdict on this response to the SASL mechanism in the facts.
    Login(Vec<u8>),
    /// The handshake is complete, and the client waits for the answer to its open.
    Open,
}

/// Why a connection is over.
#[derive(Debug)]
pub(super) enum End<E> {
    /// The socket is lost or is given up, and nothing more is said on it.
    Lost,
    ClosedByClient,
    Failed(E),
}

/// What a frame that has not been taken waits for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Wait {
    RoomToPublish,
    /// An event from a channel, or the end of an alarm.
    Event,
}

pub(super) struct Heartbeats {
    pub frame: &'static [u8],
    /// How often the connection is checked. A heartbeat is sent if nothing else has been since the last check.
    pub period: Duration,
    pub is_expected_by_client: bool,
    /// For how long the client may be silent.
    pub silence_max: Option<Duration>,
}

/// What the broker says of itself.
pub(super) struct Identity {
    pub node: String,
    pub properties: [(&'static str, String); 7],
    /// The operator has chosen the product's name.
    pub is_renamed: bool,
}

/// An open connection's surroundings. The driver empties `output` and `calls` after each step.
pub(super) struct Io {
    pub broker: Arc<dyn Broker>,
    pub facts: Box<ConnectionFacts>,
    pub output: Output,
    pub calls: Vec<(u16, Call)>,
    /// A token with which the client renews its login. The adapter takes no more input until it has been accepted.
    pub new_secret: Option<Vec<u8>>,
    /// Asks for a call of [`Adapter::wake`], unless one is already due.
    pub wakes_after: Option<Duration>,
}

impl Io {
    /// What publishes of this size have to wait for, if anything. Notes whether that is an alarm.
    pub fn wait_to_publish(&self, bytes: usize, is_blocked: &mut bool) -> Option<Wait> {
        *is_blocked = self.broker.alarm().is_some();
        if *is_blocked {
            Some(Wait::Event)
        } else {
            (!self.broker.has_room_to_publish(bytes)).then_some(Wait::RoomToPublish)
        }
    }
}

/// What an adapter wants done with one of its channels.
#[derive(Debug)]
pub(super) enum Call {
    Open,
    Send(Requests),
    /// Closes the channel after all that has been sent to it.
    Close,
}

#[derive(Default)]
pub(super) struct Output {
    pub bytes: Vec<u8>,
    /// The guards to drop once the bytes have been written.
    pub guards: Vec<Guard>,
    /// How many of the bytes no channel's budget covers.
    pub unbudgeted: usize,
}

impl Output {
    /// Adds frames that the connection sends by itself, and not for a channel.
    pub fn put_unbudgeted(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        let before = self.bytes.len();
        write(&mut self.bytes);
        self.unbudgeted += self.bytes.len() - before;
    }
}

/// What an adapter may ask of the broker without waiting.
pub(super) trait Broker: Send + Sync {
    fn validate(&self, properties: &Properties, body_len: u64) -> Result<(), Fault>;
    fn message_bytes_max(&self) -> usize;
    /// The user's rights, unless they allow any publish.
    fn publishing_rights(&self) -> Option<Arc<Rights>>;
    fn unfinished(&self) -> &Unfinished;
    /// Counts a channel or a session against the limits of the user and the virtual host, while the guard lives.
    fn count_channel(&self) -> Result<Guard, Fault>;
    /// Holds back the connection's deliveries by this many bytes, while the guard lives.
    fn charge_output(&self, bytes: usize) -> Guard;
    fn has_room_to_publish(&self, bytes: usize) -> bool;
    /// Why publishers are blocked, if a resource alarm is on.
    fn alarm(&self) -> Option<&'static str>;
    fn has_majority(&self) -> bool;
    fn nodes(&self) -> Nodes;
    fn wall_millis(&self) -> u64;
    fn generate_name(&self, prefix: &str) -> Name;
}

impl Broker for Client {
    fn validate(&self, properties: &Properties, body_len: u64) -> Result<(), Fault> {
        Client::validate(self, properties, body_len)
    }

    fn message_bytes_max(&self) -> usize {
        self.context.settings.message_bytes_max
    }

    fn publishing_rights(&self) -> Option<Arc<Rights>> {
        self.rights().filter(|rights| !rights.may_publish_anything())
    }

    fn unfinished(&self) -> &Unfinished {
        &self.unfinished
    }

    fn count_channel(&self) -> Result<Guard, Fault> {
        Ok(Box::new(Place::take(&self.context, &self.login.user, &self.login.virtual_host, Counted::Channels)?))
    }

    fn charge_output(&self, bytes: usize) -> Guard {
        Box::new(self.output.take(bytes))
    }

    fn has_room_to_publish(&self, bytes: usize) -> bool {
        self.replica.publish_budget.has_room_for(bytes)
    }

    fn alarm(&self) -> Option<&'static str> {
        self.context.alarms.reason()
    }

    fn has_majority(&self) -> bool {
        *self.replica.majority.lock() == Majority::Present
    }

    fn nodes(&self) -> Nodes {
        let Status { leader, configuration, .. } = self.replica.status();
        Nodes { leader, replicas: configuration.voters.iter().map(|node| self.context.name_of(*node)).collect() }
    }

    fn wall_millis(&self) -> u64 {
        self.context.platform.wall_millis()
    }

    fn generate_name(&self, prefix: &str) -> Name {
        self.context.platform.generate_name(prefix)
    }
}

impl<E> From<std::io::Error> for End<E> {
    fn from(_: std::io::Error) -> Self {
        Self::Lost
    }
}

impl<E: From<Fault>> From<Fault> for End<E> {
    fn from(fault: Fault) -> Self {
        Self::Failed(fault.into())
    }
}
