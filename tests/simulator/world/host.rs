//! One machine, and the node on it. Each process has a runtime of its own, whose clock moves only when it is told to.

use super::disk::{Drive, Mount};
use super::network;
use super::network::{Network, Port};
use super::panics::INJECTED;
use fastrand::Rng;
use lockstep_actors::plugin::Registered;
use lockstep_actors::{BoxFuture, ClientPort, Cluster, End, Listeners, Node, Platform, PortProtocol, Settings, Socket};
use lockstep_protocol::{READABLE_VERSION, Unreadable};
use lockstep_storage::Error;
use parking_lot::{Mutex, MutexGuard};
use std::ops::RangeInclusive;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task;
use std::time::Duration;
use tokio::runtime::Runtime;
use tokio::time::sleep;
use tracing::subscriber::NoSubscriber;

pub const MEMORY: u64 = 1 << 30;

pub struct Host {
    pub number: usize,
    pub drive: Drive,
    pub settings: Settings,
    pub plugins: Vec<Registered>,
    /// What happens to the drive if its fuse blows.
    pub fuse_cuts_power: bool,
    /// Its monotonic clock's speed, in percent.
    pub pace: u64,
    pub is_damaged: bool,
    /// Its data directory has been wiped, or put back to an old copy.
    pub has_lost_files: bool,
    /// It has been removed or has yet to join, and starts with an empty disk.
    pub is_outside: bool,
    /// If its node stops for lack of a version that the cluster has switched on, it is started with that version.
    pub is_upgraded_when_too_old: bool,
    pub has_mqtt: bool,
    joining: Cluster,
    pub process: Option<Process>,
    conditions: Arc<Mutex<Conditions>>,
    network: Arc<Mutex<Network>>,
}

pub struct Conditions {
    random: Rng,
    pub true_millis: u64,
    pub wall_error: i64,
    /// How long a job waits for the disk, and then again for the news of it.
    pub disk_millis: RangeInclusive<u64>,
    pub memory_used: u64,
    /// The call to the platform, this many from now, that panics in whichever actor makes it.
    pub panic_fuse: Option<u32>,
}

pub struct Process {
    pub node: Arc<Node>,
    pub amqp: Port,
    pub mqtt: Port,
    /// For how long it has been paused.
    pub paused_millis: Option<u64>,
    pub is_stopping: bool,
    pub runtime: Runtime,
}

struct VirtualPlatform {
    host: usize,
    is_alive: Arc<AtomicBool>,
    conditions: Arc<Mutex<Conditions>>,
    network: Arc<Mutex<Network>>,
}

impl Host {
    pub fn new(
        number: usize,
        settings: Settings,
        plugins: Vec<Registered>,
        joining: Cluster,
        network: Arc<Mutex<Network>>,
        mut random: Rng,
    ) -> Self {
        let drive = Drive::new(random.u64(..));
        let conditions =
            Conditions { random, true_millis: 0, wall_error: 0, disk_millis: 0..=2, memory_used: 0, panic_fuse: None };
        let conditions = Arc::new(Mutex::new(conditions));
        Self {
            number,
            drive,
            settings,
            plugins,
            fuse_cuts_power: false,
            pace: 100,
            is_damaged: false,
            has_lost_files: false,
            is_outside: false,
            is_upgraded_when_too_old: false,
            has_mqtt: false,
            joining,
            process: None,
            conditions,
            network,
        }
    }

    pub fn conditions(&self) -> MutexGuard<'_, Conditions> {
        self.conditions.lock()
    }

    pub fn node(&self) -> Option<&Node> {
        self.process.as_ref().map(|process| &*process.node)
    }

    pub fn mount(&self) -> Mount {
        Mount { drive: self.drive.clone(), is_alive: Arc::new(true.into()) }
    }

    /// Does nothing if the node is running.
    pub fn start(&mut self) -> Result<(), Error> {
        if self.process.is_some() {
            return Ok(());
        }
        if std::mem::take(&mut self.is_outside) {
            self.drive.lock().delete(super::DATA_DIR.as_ref());
            self.use_join_flags();
        }
        self.conditions().panic_fuse = None;
        let (mount, host) = (self.mount(), self.number);
        let ((amqp, clients), (port, peers)) = (network::listen(&mount.is_alive), network::listen(&mount.is_alive));
        let (mqtt, devices) = network::listen(&mount.is_alive);
        self.network.lock().bind(host, port, amqp.clone());
        let (is_alive, conditions, network) = (mount.is_alive.clone(), self.conditions.clone(), self.network.clone());
        let platform = Arc::new(VirtualPlatform { host, is_alive, conditions, network });
        let mut clients = vec![ClientPort { acceptor: clients, protocol: PortProtocol::Amqp, is_secure: false }];
        let protocol = PortProtocol::Mqtt { is_websocket: false };
        clients.extend(self.has_mqtt.then_some(ClientPort { acceptor: devices, protocol, is_secure: false }));
        let listeners = Listeners { clients, peers: Some(peers) };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        let node = match runtime.block_on(Node::start(
            self.settings.clone(),
            &self.plugins,
            platform,
            Arc::new(mount),
            listeners,
        )) {
            Err(Error::Unfit { objection, .. }) if objection.contains("was removed") => {
                self.is_outside = true;
                return self.start();
            }
            Err(error) if self.upgrade_after(&error) => return self.start(),
            node => node?,
        };
        self.process =
            Some(Process { node: node.into(), amqp, mqtt, paused_millis: None, is_stopping: false, runtime });
        Ok(())
    }

    /// Whether that is the cure for the error.
    fn upgrade_after(&mut self, error: &Error) -> bool {
        let is_too_old =
            matches!(error, Error::TooOld(_) | Error::UnreadableEntry { cause: Unreadable::TooNew(_), .. });
        let upgrades = is_too_old && self.is_upgraded_when_too_old && self.settings.machine_version < READABLE_VERSION;
        self.settings.machine_version += u32::from(upgrades);
        upgrades
    }

    pub fn use_join_flags(&mut self) {
        self.settings.cluster = Some(self.joining.clone());
    }

    /// SIGTERM. The process ends when the node has stopped.
    pub fn terminate(&mut self) {
        if let Some(Process { node, amqp: (_, is_alive), runtime, is_stopping, .. }) = &mut self.process {
            *is_stopping = true;
            let (node, is_alive) = (node.clone(), is_alive.clone());
            self.fuse_cuts_power = false;
            runtime.spawn(async move {
                node.shutdown().await;
                is_alive.store(false, Ordering::Relaxed);
            });
        }
    }

    /// `kill -9`: the kernel keeps what was written, and closes the sockets.
    pub fn kill(&mut self) {
        if let Some(Process { node, amqp: (_, is_alive), runtime, .. }) = self.process.take() {
            is_alive.store(false, Ordering::Relaxed);
            self.conditions().panic_fuse = None;
            // The runtime drops its tasks in an order that no seed replays.
            tracing::subscriber::with_default(NoSubscriber::new(), || {
                let entered = runtime.enter();
                drop((node, entered));
                drop(runtime);
            });
        }
    }

    pub fn cut_power(&mut self) {
        self.kill();
        self.drive.lock().lose_power();
        self.network.lock().dark.insert(self.number);
    }

    pub fn set_paused(&mut self, is_paused: bool) {
        let Some(process) = &mut self.process else { return };
        if is_paused {
            process.paused_millis.get_or_insert(0);
        } else if let Some(millis) = process.paused_millis.take() {
            process.runtime.block_on(tokio::time::advance(Duration::from_millis(millis)));
        }
    }

    pub fn run_for(&mut self, millis: u64) {
        self.conditions().true_millis += millis;
        let Some(process) = &mut self.process else { return };
        match &mut process.paused_millis {
            Some(paused) => *paused += millis,
            None => process.runtime.block_on(async { sleep(Duration::from_micros(millis * self.pace * 10)).await }),
        }
        if !process.amqp.1.load(Ordering::Relaxed) {
            if self.fuse_cuts_power { self.cut_power() } else { self.kill() }
        }
        if self.failure().is_some_and(|error| self.upgrade_after(&error)) {
            self.kill();
            // A start that the disk fails is made up for when the faults end.
            let _ = self.start();
        }
        if self.failure().is_some_and(|error| matches!(*error, Error::Removed)) {
            self.kill();
            self.is_outside = true;
        }
    }

    /// Why the node has given up, if it has.
    pub fn failure(&self) -> Option<Arc<Error>> {
        match pin!(self.node()?.failed()).poll(&mut task::Context::from_waker(task::Waker::noop())) {
            task::Poll::Ready(error) => Some(error),
            task::Poll::Pending => None,
        }
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.kill();
    }
}

impl VirtualPlatform {
    fn call(&self) -> MutexGuard<'_, Conditions> {
        let mut conditions = self.conditions.lock();
        let fuse = conditions.panic_fuse;
        conditions.panic_fuse = fuse.and_then(|fuse| fuse.checked_sub(1));
        assert!(fuse != Some(0), "{INJECTED}");
        conditions
    }
}

impl Platform for VirtualPlatform {
    fn wall_millis(&self) -> u64 {
        const A_DAY_IN_2026: u64 = 1_780_000_000_000;
        let conditions = self.call();
        (A_DAY_IN_2026 + conditions.true_millis).saturating_add_signed(conditions.wall_error)
    }

    fn fill_random(&self, bytes: &mut [u8]) {
        self.call().random.fill(bytes);
    }

    fn run_blocking(&self, job: Box<dyn FnOnce() + Send>) -> BoxFuture<'static, ()> {
        let conditions = &mut *self.call();
        let [before, after] =
            [(); 2].map(|()| Duration::from_millis(conditions.random.u64(conditions.disk_millis.clone())));
        // Like a thread's, the job goes on if its caller dies.
        let running = tokio::spawn(async move {
            sleep(before).await;
            job();
            sleep(after).await;
        });
        Box::pin(async { drop(running.await) })
    }

    fn run_plugin(&self, job: Box<dyn FnOnce() + Send>) {
        drop(self.run_blocking(job));
    }

    fn connect(&self, address: &str) -> BoxFuture<'static, std::io::Result<Socket>> {
        drop(self.call());
        self.network.lock().dial(self.host, address, self.is_alive.clone())
    }

    /// A real handshake would draw on randomness that no seed replays, and the network forges what it can read.
    fn encrypt(&self, _: End, socket: Socket) -> BoxFuture<'static, std::io::Result<Socket>> {
        Box::pin(async move { Ok(Socket { binding: Some([0; 32]), ..socket }) })
    }

    fn memory_used(&self) -> u64 {
        self.conditions.lock().memory_used
    }

    fn memory_total(&self) -> u64 {
        MEMORY
    }
}
