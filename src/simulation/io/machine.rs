//! A simulated machine: its name, address, power and wall clock, and what a node may ask about it.

use std::any::Any;
use std::cell::RefCell;
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::rc::Rc;

use uuid::Uuid;

use super::process::{self, ProcessId};
use super::{Process, random, tcp};
use crate::io::real::machine as real;

/// Nodes size their caches by it. It is not enforced.
const DESCRIPTOR_LIMIT: usize = 65_536;

thread_local! {
    static MACHINES: RefCell<Vec<State>> = const { RefCell::new(Vec::new()) };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Machine(usize);

struct State {
    name: String,
    cpus: usize,
    /// `None` while it has no power.
    boot_id: Option<Uuid>,
    clock_offset_ms: i64,
    locals: Vec<Rc<dyn Any>>,
}

impl Machine {
    /// It is on, and its name resolves to its address.
    pub fn new(name: &str, cpus: usize) -> Self {
        MACHINES.with_borrow_mut(|all| {
            all.push(State {
                name: name.into(),
                cpus,
                boot_id: Some(random::uuid()),
                clock_offset_ms: 0,
                locals: Vec::new(),
            });
            Self(all.len() - 1)
        })
    }

    pub(super) fn all() -> impl Iterator<Item = Self> {
        (0..MACHINES.with_borrow(Vec::len)).map(Self)
    }

    fn with<T>(self, act: impl FnOnce(&mut State) -> T) -> T {
        MACHINES.with_borrow_mut(|all| act(&mut all[self.0]))
    }

    pub fn name(self) -> String {
        self.with(|state| state.name.clone())
    }

    pub fn ip(self) -> IpAddr {
        Ipv4Addr::from_bits(Ipv4Addr::new(10, 0, 0, 1).to_bits() + self.0 as u32).into()
    }

    /// Starts a process.
    pub fn spawn<T: 'static>(self, name: &str, main: impl FnOnce() -> T + 'static) -> Process<T> {
        assert!(self.is_on(), "{} has no power", self.name());
        Process::start(self, name, main)
    }

    /// Runs a process, and waits for it.
    pub fn call<T: 'static>(self, main: impl FnOnce() -> T + 'static) -> T {
        self.spawn("call", main).join().expect("nothing kills it meanwhile")
    }

    pub fn is_on(self) -> bool {
        self.with(|state| state.boot_id.is_some())
    }

    /// Its peers are told nothing.
    pub fn cut_power(self) {
        if self.with(|state| state.boot_id.take()).is_some() {
            tcp::forget_all_on(self);
            process::kill_all_on(self);
            self.drive().lose_power();
        }
    }

    /// From now on it resets the connections that it had before.
    pub fn power_on(self) {
        self.with(|state| _ = state.boot_id.get_or_insert_with(random::uuid));
    }

    pub(super) fn clock_offset_ms(self) -> i64 {
        self.with(|state| state.clock_offset_ms)
    }

    /// How far its wall clock is ahead.
    pub fn set_clock_offset_ms(self, offset_ms: i64) {
        self.with(|state| state.clock_offset_ms = offset_ms);
    }

    /// Its one value of this type, which outlasts its processes and its power.
    pub fn local<T: Default + 'static>(self) -> Rc<T> {
        let found = self.with(|state| state.locals.iter().find_map(|local| local.clone().downcast().ok()));
        found.unwrap_or_else(|| {
            let made = Rc::<T>::default();
            self.with(|state| state.locals.push(made.clone()));
            made
        })
    }
}

pub(super) fn finish() {
    drop(MACHINES.take());
}

/// `None` outside a simulation.
pub fn this_machine() -> Option<Machine> {
    ProcessId::current().map(ProcessId::machine)
}

pub fn allowed_cpus() -> io::Result<Vec<usize>> {
    this_machine()
        .map_or_else(real::allowed_cpus, |machine| Ok(machine.with(|state| 0..state.cpus).collect()))
}

pub fn host_name() -> String {
    this_machine().map_or_else(real::host_name, Machine::name)
}

pub fn boot_id() -> Uuid {
    this_machine()
        .map_or_else(real::boot_id, |machine| machine.with(|state| state.boot_id).unwrap_or_default())
}

pub fn descriptor_limit() -> usize {
    if this_machine().is_some() { DESCRIPTOR_LIMIT } else { real::descriptor_limit() }
}

pub fn memory_limit() -> Option<usize> {
    if this_machine().is_some() { None } else { real::memory_limit() }
}
