//! A cluster in one thread. Time passes in steps: each node runs for the step, and then the network delivers.

mod disk;
mod host;
pub mod log;
mod membership;
mod network;
mod panics;
pub mod traces;

pub use disk::Image;
pub use host::{Host, MEMORY};

use fastrand::Rng;
use lockstep_actors::operator::Operator;
use lockstep_actors::plugin::Registered;
use lockstep_actors::{Cluster, Member, Settings, Socket, Status};
use lockstep_protocol::limits::{ALLOWANCE_DEFAULT, REPLICAS_DEFAULT};
use lockstep_protocol::log::{Definition, Grant, MetadataCommand, Policy, PolicyKind};
use lockstep_protocol::machine::{Machine, QueueInfo};
use lockstep_protocol::{Digest, Fault, GroupId};
use lockstep_storage::Error;
use network::Network;
use parking_lot::{Mutex, MutexGuard};
use ractor::ActorCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

/// The virtual host `/`.
pub const GROUP: GroupId = GroupId(1);
/// The first virtual host that is added.
pub const SECOND_GROUP: GroupId = GroupId(2);
pub const DATA_DIR: &str = "/data";
pub const NODE_TIMEOUT_MILLIS: u64 = 1000;
const REPLACE_AFTER_MILLIS: u64 = 5 * NODE_TIMEOUT_MILLIS;
const SECRET: &[u8] = b"secret";

/// The virtual time after which something that should happen is taken never to.
const PATIENCE_MILLIS: u64 = 120_000;

pub struct World {
    pub now: u64,
    pub random: Rng,
    pub hosts: Vec<Host>,
    /// The length of a step, which is also the network's latency.
    pub step_millis: RangeInclusive<u64>,
    /// Unless a story has made the replicas differ, any difference fails the run.
    pub expects_divergence: bool,
    /// Every publish passes a plugin, and a fault in that refuses whatever was being shown to it.
    pub has_detour: bool,
    /// The Raft groups whose checkpoints are compared at each step.
    pub watched: BTreeSet<GroupId>,
    network: Arc<Mutex<Network>>,
    digests: BTreeMap<(GroupId, u64), Digest>,
}

/// The hosts after the founders are down, and join when they are started.
pub struct Shape {
    pub founders: usize,
    pub spares: usize,
    pub plugins: Vec<Registered>,
    pub allowance: u32,
    /// The host that takes every entry of deferred records for a long one, since applying takes no simulated time.
    pub slow_applier: Option<usize>,
    /// Whether the nodes also listen for MQTT.
    pub has_mqtt: bool,
}

impl Shape {
    pub fn of(founders: usize) -> Self {
        Self {
            founders,
            spares: 0,
            plugins: Vec::new(),
            allowance: ALLOWANCE_DEFAULT,
            slow_applier: None,
            has_mqtt: false,
        }
    }
}

impl std::fmt::Display for Shape {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { founders, spares, plugins, allowance, .. } = self;
        write!(f, "{founders} founders, {spares} spares, {} plugins, an allowance of {allowance}", plugins.len())
    }
}

impl World {
    /// A cluster that is serving, with segments so small that a few messages fill one.
    pub fn new(nodes: usize, seed: u64) -> Self {
        Self::of(&Shape::of(nodes), seed)
    }

    pub fn with_plugins(nodes: usize, seed: u64, plugins: &[Registered]) -> Self {
        Self::of(&Shape { plugins: plugins.into(), ..Shape::of(nodes) }, seed)
    }

    /// Without spares, every node has a replica of `/`.
    pub fn of(shape: &Shape, seed: u64) -> Self {
        let mut world = Self::founded(shape, seed);
        if shape.spares == 0 && shape.founders > REPLICAS_DEFAULT.into() {
            world.gather(&[]);
        }
        world
    }

    pub fn with_spares(founders: usize, spares: usize, seed: u64, plugins: &[Registered]) -> Self {
        Self::founded(&Shape { spares, plugins: plugins.into(), ..Shape::of(founders) }, seed)
    }

    fn founded(shape: &Shape, seed: u64) -> Self {
        let &Shape { founders: nodes, spares, ref plugins, allowance, slow_applier, has_mqtt } = shape;
        panics::watch();
        log::begin();
        let (mut random, network) = (Rng::with_seed(seed), Arc::<Mutex<Network>>::default());
        let members = (0..nodes).map(|number| Member { name: format!("n{number}"), address: number.to_string() });
        let cluster = match (nodes, spares) {
            (1, 0) => None,
            (1, _) => Some(Cluster { address: Some("0".into()), ..Cluster::new(SECRET) }),
            _ => Some(Cluster { founders: members.collect(), ..Cluster::new(SECRET) }),
        };
        let segment_bytes = 16 << random.u32(10..=13);
        let host = |number: usize| {
            let mut settings = Settings {
                cluster: cluster.clone(),
                node_timeout: Duration::from_millis(NODE_TIMEOUT_MILLIS),
                replace_after: Some(Duration::from_millis(REPLACE_AFTER_MILLIS)),
                disk_free_min: Some(256 << 10),
                segment_bytes,
                allowance,
                ..Settings::new(format!("n{number}"), DATA_DIR)
            };
            if slow_applier == Some(number) {
                settings.long_entry_time = Duration::ZERO;
            }
            let contacts = (0..nodes + spares).map(|number| number.to_string()).collect();
            let joining = Cluster { address: Some(number.to_string()), contacts, ..Cluster::new(SECRET) };
            Host::new(number, settings, plugins.clone(), joining, network.clone(), random.fork())
        };
        let mut hosts: Vec<Host> = (0..nodes + spares).map(host).collect();
        hosts.iter_mut().for_each(|host| host.has_mqtt = has_mqtt);
        hosts[nodes..].iter_mut().for_each(|host| host.is_outside = true);
        let mut world = Self {
            now: 0,
            random,
            hosts,
            step_millis: 1..=10,
            expects_divergence: false,
            has_detour: false,
            watched: [GroupId::METADATA, GROUP, SECOND_GROUP].into(),
            network,
            digests: [].into(),
        };
        world.hosts[..nodes].iter_mut().for_each(|host| host.start().unwrap());
        let is_led = |world: &Self, host| world.status(host).is_some_and(|it| it.is_serving && it.leader.is_some());
        world
            .run_until("the founders", |world| (0..nodes.min(REPLICAS_DEFAULT.into())).all(|host| is_led(world, host)));
        world
    }

    pub fn network(&self) -> MutexGuard<'_, Network> {
        self.network.lock()
    }

    pub fn connect_mqtt(&self, host: usize) -> Option<Socket> {
        let port = &self.hosts[host].process.as_ref()?.mqtt;
        self.network().connect((host, host), Arc::new(true.into()), port).ok()
    }

    pub fn connect(&self, host: usize) -> Option<Socket> {
        let port = &self.hosts[host].process.as_ref()?.amqp;
        self.network().connect((host, host), Arc::new(true.into()), port).ok()
    }

    pub fn step(&mut self) {
        let millis = self.random.u64(self.step_millis.clone());
        self.now += millis;
        for host in &mut self.hosts {
            log::speak_as(self.now, Some(host.number));
            host.run_for(millis);
        }
        log::speak_as(self.now, None);
        self.network.lock().step(self.now, &mut self.random);
        panics::assert_none();
        log::assert_no_failed_audit();
        if !self.expects_divergence {
            self.compare_checkpoints();
        }
    }

    fn compare_checkpoints(&mut self) {
        for (host, group) in self.hosts.iter().flat_map(|host| self.watched.iter().map(move |group| (host, *group))) {
            let Some(status) = host.node().and_then(|node| node.status(group)) else { continue };
            assert!(status.mismatches == 0 && !status.is_diverged, "the replicas of group {group} have diverged");
            if let Some(agreed) = status.agreed {
                let first = *self.digests.entry((group, agreed.position.index)).or_insert(agreed.digest);
                assert_eq!(first, agreed.digest, "two states were agreed on at one index");
            }
        }
    }

    pub fn run_for(&mut self, millis: u64) {
        let end = self.now + millis;
        self.run_until("time to pass", |world| world.now >= end);
    }

    pub fn run_until(&mut self, what: &str, mut is_done: impl FnMut(&mut Self) -> bool) {
        self.find(what, |world| is_done(world).then_some(()));
    }

    pub fn find<T>(&mut self, what: &str, mut find: impl FnMut(&mut Self) -> Option<T>) -> T {
        let deadline = self.now + PATIENCE_MILLIS;
        loop {
            if let Some(found) = find(self) {
                return found;
            }
            if let Some(error) =
                self.hosts.iter().filter_map(Host::failure).find(|error| !matches!(**error, Error::Removed))
            {
                panic!("a node gave up: {error}");
            }
            assert!(self.now < deadline, "gave up waiting for {what}");
            self.step();
        }
    }

    pub fn run_until_serving(&mut self) {
        let is_serving = |world: &Self, host| world.status(host).is_some_and(|it| it.is_serving && it.leader.is_some());
        self.run_until("every node to serve", |world| (0..world.hosts.len()).all(|host| is_serving(world, host)));
    }

    /// One that will close no connection for coming upon damage.
    pub fn whole_host(&self) -> usize {
        self.hosts.iter().position(|host| !host.is_damaged).unwrap()
    }

    pub fn has_lost_data(&self) -> bool {
        self.hosts.iter().any(|host| host.is_damaged || host.has_lost_files)
    }

    pub fn status(&self, host: usize) -> Option<Status> {
        self.hosts[host].node()?.status(GROUP)
    }

    /// The node that thinks it leads in the highest term.
    pub fn leader(&self) -> Option<usize> {
        let leading =
            |host: &Host| self.status(host.number).filter(|it| it.leader.as_ref() == Some(&host.settings.name));
        self.hosts.iter().filter_map(|host| Some((leading(host)?.term, host.number))).max().map(|(_, host)| host)
    }

    /// The leader, and then the others.
    pub fn roles<const N: usize>(&mut self) -> [usize; N] {
        let leader = self.find("a leader", |world| world.leader());
        std::array::from_fn(|place| (leader + place) % self.hosts.len())
    }

    pub fn isolate(&mut self, host: usize) {
        let others = (0..self.hosts.len()).filter(|other| *other != host);
        self.network().blocked.extend(others.flat_map(|other| [(host, other), (other, host)]));
    }

    /// Ends every fault that lasts, and starts the nodes that are down.
    pub fn heal(&mut self) {
        let mut network = self.network();
        (network.blocked, network.delays, network.forgeries) = Default::default();
        drop(network);
        for host in &mut self.hosts {
            let mut drive = host.drive.lock();
            (drive.fuse, drive.error_odds, drive.free_pages) = Default::default();
            drop(drive);
            let mut conditions = host.conditions();
            (conditions.disk_millis, conditions.memory_used, conditions.panic_fuse) = (0..=2, 0, None);
            drop(conditions);
            host.set_paused(false);
            if host.process.as_ref().is_some_and(|process| process.is_stopping) {
                host.kill();
            }
            host.start().unwrap();
        }
    }

    /// Call it before a client that has to stay connected. A node that is behind may install a snapshot, which closes it.
    pub fn catch_up_everywhere(&mut self) {
        let applied = |world: &Self, host| world.status(host).map_or(0, |status| status.applied);
        let furthest = (0..self.hosts.len()).map(|host| applied(self, host)).max().unwrap();
        self.run_until("every node to catch up", |world| {
            (0..world.hosts.len()).all(|it| applied(world, it) >= furthest)
        });
    }

    pub fn inspect<T: Send + 'static>(
        &self,
        host: usize,
        read: impl FnOnce(&Machine) -> T + Send + 'static,
    ) -> Option<T> {
        self.inspect_group(host, GROUP, read)
    }

    pub fn inspect_group<T: Send + 'static>(
        &self,
        host: usize,
        group: GroupId,
        read: impl FnOnce(&Machine) -> T + Send + 'static,
    ) -> Option<T> {
        self.hosts[host].node()?.status(group).filter(|status| status.is_serving)?;
        // A paused node would run for the question, with its clock standing still.
        let process = self.hosts[host].process.as_ref().filter(|process| process.paused_millis.is_none())?;
        let answer = async { tokio::time::timeout(Duration::from_millis(10), process.node.inspect(group, read)).await };
        process.runtime.block_on(answer).ok()?
    }

    pub fn queue(&self, host: usize, name: &str) -> Option<QueueInfo> {
        let name = name.to_owned();
        self.inspect(host, move |machine| machine.host()?.queue_info(name.as_bytes()))?
    }

    /// Asks a node for the change without waiting, and so gives only an answer that comes at once.
    pub fn try_policy(
        &self,
        host: usize,
        kind: PolicyKind,
        name: &str,
        policy: Option<Policy>,
    ) -> Option<Result<(), Fault>> {
        let process = self.hosts[host].process.as_ref().filter(|process| process.paused_millis.is_none())?;
        let operator = process.node.operator();
        let change = async {
            policy.iter().try_for_each(|policy| policy.check(kind))?;
            operator.define(GROUP, &[Definition::Policy { kind, name: name.into(), policy }]).await;
            Ok(())
        };
        process.runtime.block_on(async { tokio::time::timeout(Duration::ZERO, change).await.ok() })
    }

    pub fn set_policy(
        &mut self,
        host: usize,
        kind: PolicyKind,
        name: &str,
        policy: Option<Policy>,
    ) -> Result<(), Fault> {
        let answer = self.try_policy(host, kind, name, policy);
        // What a client asks afterwards takes the same way to the log.
        self.fill(host, "barrier", Default::default(), [""; 0]);
        answer.unwrap_or(Ok(()))
    }

    /// Proposes changes to the cluster metadata, if the node can at once.
    pub fn register(&self, host: usize, commands: &[MetadataCommand]) {
        if let Some(process) = self.hosts[host].process.as_ref().filter(|process| process.paused_millis.is_none()) {
            let operator = process.node.operator();
            process
                .runtime
                .block_on(async { tokio::time::timeout(Duration::ZERO, operator.register(commands)).await.ok() });
        }
    }

    /// Lets time pass until the node, which must not stop meanwhile, has done the work.
    pub fn operate<T: Send + 'static, F: Future<Output = T> + Send + 'static>(
        &mut self,
        host: usize,
        work: impl FnOnce(Operator) -> F,
    ) -> T {
        let process = self.hosts[host].process.as_ref().expect("the node is running");
        let (sender, result) = std::sync::mpsc::channel();
        let work = work(process.node.operator());
        process.runtime.spawn(async move { drop(sender.send(work.await)) });
        self.find("the operator's work", |_| result.try_recv().ok())
    }

    /// Returns once all that the node has submitted is applied.
    pub fn flush(&mut self, host: usize) {
        let node = self.hosts[host].process.as_ref().expect("the node is running").node.clone();
        self.operate(host, |_| async move { node.flush().await });
    }

    /// Returns once it has been proposed.
    pub fn add_virtual_host(&mut self, host: usize, name: &str) {
        self.client(host);
        let grant = MetadataCommand::Grant {
            user: "guest".into(),
            virtual_host: name.into(),
            grant: Some(Grant::everything()),
        };
        self.register(
            host,
            &[MetadataCommand::VirtualHost { name: name.into(), settings: Some(Default::default()) }, grant],
        );
    }

    /// Compares the states themselves, and not what the replicas say of them.
    pub fn assert_replicas_identical(&mut self) {
        let states = self.find("the replicas to reach one index", |world| {
            let read = |host| world.inspect(host, |machine| (machine.position(), machine.to_bytes()));
            let states: Vec<_> = (0..world.hosts.len()).map(read).collect::<Option<_>>()?;
            states.iter().all(|(position, _)| *position == states[0].0).then_some(states)
        });
        assert!(states.iter().all(|state| *state == states[0]), "the replicas differ at {:?}", states[0].0);
    }

    /// Every actor of a node but its root, each before its children.
    pub fn actors(&self, host: usize) -> Vec<ActorCell> {
        self.hosts[host].node().map_or(Vec::new(), |node| lockstep_actors::family(node.root()).split_off(1))
    }
}
