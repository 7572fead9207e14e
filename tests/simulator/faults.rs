//! Faults that strike at random. Each seed has its own mix, since a fault that is always there hides the others.

use crate::world::{DATA_DIR, Image, MEMORY, World, log};
use lockstep_actors::{is_channel, kill_tree};
use lockstep_storage::Error;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Isolate,
    Split,
    OneWay,
    Delay,
    Reset,
    Pause,
    Kill,
    CutPower,
    CutAllPower,
    /// A kill or a power cut just before some sync, rename or unlink.
    DieAtDisk,
    SlowDisk,
    IoErrors,
    FullDisk,
    LowMemory,
    StepClock,
    SkewClock,
    KillActor,
    /// A channel is a small share of the actors, and the one whose death leaves most to clear up.
    KillChannel,
    Panic,
    FlipBit,
    BadSector,
    DeleteFile,
    Wipe,
    /// The data directory goes back to how it was before the faults began.
    OldCopy,
}
use Fault::*;

const ALL: [Fault; 24] = [
    Isolate,
    Split,
    OneWay,
    Delay,
    Reset,
    Pause,
    Kill,
    CutPower,
    CutAllPower,
    DieAtDisk,
    SlowDisk,
    IoErrors,
    FullDisk,
    LowMemory,
    StepClock,
    SkewClock,
    KillActor,
    KillChannel,
    Panic,
    FlipBit,
    BadSector,
    DeleteFile,
    Wipe,
    OldCopy,
];

pub struct Nemesis {
    mix: Vec<Fault>,
    next_strike: u64,
    /// When each fault is to end, and on which host.
    endings: Vec<(u64, Fault, usize)>,
    /// Data can be recovered only while all its other copies are whole, so a run loses at most one.
    pub may_damage: bool,
    /// Of each host's drive.
    old_copies: Vec<Image>,
}

impl Nemesis {
    pub fn new(world: &mut World) -> Self {
        let mut mix: Vec<_> = (0..world.random.usize(1..8)).map(|_| ALL[world.random.usize(..ALL.len())]).collect();
        mix.push([Kill, CutPower, Isolate][world.random.usize(..3)]);
        let old_copies = world.hosts.iter().map(|host| host.drive.lock().image()).collect();
        if mix.contains(&OldCopy) {
            // Peers notice a copy only once they have heard of a later state, which a busy node tells them each second.
            world.fill(0, "before-the-faults", Default::default(), [""]);
            world.run_for(2500);
        }
        Self { mix, old_copies, next_strike: world.now + 500, endings: Vec::new(), may_damage: world.hosts.len() > 1 }
    }

    /// For a run whose promises are about time.
    pub fn spare_the_clocks(&mut self) {
        self.mix.retain(|fault| !matches!(fault, StepClock | SkewClock));
    }

    pub fn step(&mut self, world: &mut World) {
        let now = world.now;
        for (_, fault, host) in self.endings.extract_if(.., |(when, ..)| *when <= now) {
            log::note(format_args!("{fault:?} ends on n{host}"));
            end(world, fault, host);
        }
        if now >= self.next_strike {
            self.next_strike = now + world.random.u64(..1200);
            let fault = self.mix[world.random.usize(..self.mix.len())];
            let anyone = world.random.usize(..world.hosts.len());
            let host = world.leader().filter(|_| world.random.bool()).unwrap_or(anyone);
            if matches!(fault, FlipBit | BadSector | DeleteFile | Wipe | OldCopy)
                && !std::mem::take(&mut self.may_damage)
            {
                return;
            }
            log::note(format_args!("{fault:?} strikes n{host}"));
            strike(world, fault, host);
            world.hosts[host].has_lost_files |= matches!(fault, Wipe | OldCopy);
            if fault == OldCopy {
                world.hosts[host].drive.lock().restore(self.old_copies[host].clone());
            }
            let longest = [100, 1000, 4000][world.random.usize(..3)];
            self.endings.push((now + world.random.u64(..longest), fault, host));
        }
    }
}

fn strike(world: &mut World, fault: Fault, number: usize) {
    let (mut random, nodes) = (world.random.fork(), world.hosts.len());
    let other = (number + random.usize(1..nodes.max(2))) % nodes;
    let host = &mut world.hosts[number];
    match fault {
        OneWay | Delay | Reset if other == number => {}
        Isolate => world.isolate(number),
        Split => {
            let sides: Vec<_> = (0..nodes).map(|_| random.bool()).collect();
            let links = (0..nodes).flat_map(|from| (0..nodes).map(move |to| (from, to)));
            world.network().blocked.extend(links.filter(|(from, to)| sides[*from] != sides[*to]));
        }
        OneWay => _ = world.network().blocked.insert(if random.bool() { (number, other) } else { (other, number) }),
        Delay => _ = world.network().delays.insert((number, other), random.u64(..1500)),
        Reset => world.network().reset((number, other)),
        Pause => host.set_paused(true),
        Kill | OldCopy => host.kill(),
        CutPower => host.cut_power(),
        CutAllPower => world.hosts.iter_mut().for_each(|host| host.cut_power()),
        DieAtDisk => {
            host.fuse_cuts_power = random.bool();
            host.drive.lock().fuse = Some(random.u32(..30));
        }
        SlowDisk => host.conditions().disk_millis = 0..=[30, 300, 2000][random.usize(..3)],
        IoErrors => host.drive.lock().error_odds = Some([2, 30, 300][random.usize(..3)]),
        FullDisk => host.drive.lock().free_pages = Some(random.u64(..100)),
        LowMemory => host.conditions().memory_used = MEMORY,
        StepClock => host.conditions().wall_error = random.i64(-1_000_000_000..1_000_000_000),
        SkewClock => host.pace = random.u64(60..160),
        Panic => host.conditions().panic_fuse = Some(random.u32(..40)),
        KillActor => random.choice(world.actors(number)).iter().for_each(kill_tree),
        KillChannel => world.actors(number).iter().filter(|it| is_channel(it) && random.bool()).for_each(kill_tree),
        FlipBit | BadSector | DeleteFile => {
            host.is_damaged = true;
            let mut drive = host.drive.lock();
            let Some(path) = random.choice(drive.files()) else { return };
            log::note(format_args!("the victim is {}", path.display()));
            match fault {
                FlipBit => drive.flip_bit(&path),
                BadSector => drive.spoil_page(&path),
                _ => drive.delete(&path),
            }
        }
        Wipe => {
            host.kill();
            host.drive.lock().delete(DATA_DIR.as_ref());
        }
    }
}

fn end(world: &mut World, fault: Fault, number: usize) {
    let host = &mut world.hosts[number];
    match fault {
        Isolate | OneWay => world.network().blocked.retain(|(from, to)| ![from, to].contains(&&number)),
        Split => world.network().blocked.clear(),
        Delay => world.network().delays.clear(),
        Pause => host.set_paused(false),
        SlowDisk => host.conditions().disk_millis = 0..=2,
        IoErrors => host.drive.lock().error_odds = None,
        FullDisk => host.drive.lock().free_pages = None,
        LowMemory => host.conditions().memory_used = 0,
        Kill | CutPower | DieAtDisk | Wipe | OldCopy => restart(world, number),
        CutAllPower => (0..world.hosts.len()).for_each(|number| restart(world, number)),
        // Some damage comes to light only at a start.
        FlipBit | BadSector | DeleteFile if world.random.bool() => {
            world.hosts[number].kill();
            restart(world, number);
        }
        Reset | StepClock | SkewClock | KillActor | KillChannel | Panic | FlipBit | BadSector | DeleteFile => {}
    }
}

pub fn restart(world: &mut World, host: usize) {
    match world.hosts[host].start() {
        Ok(()) | Err(Error::Io { .. }) => {}
        Err(error) => panic!("n{host} refused to start: {error}"),
    }
}
