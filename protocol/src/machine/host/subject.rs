//! The part of a virtual host that a read is about, which is all that a node without a replica has to fetch.

use super::VirtualHost;
use super::target::Target;
use crate::Name;
use crate::kinds::kinds;
use crate::log::{Binding, Destination};
use std::sync::Arc;

kinds! {
    /// Each comes with the policies.
    #[derive(Clone, Debug)]
    pub enum Subject {
        Everything = 1,
        Policies = 2,
        Queues = 3,
        TheseQueues(Vec<Name>) = 4,
        Exchanges = 5,
        Exchange(Name) = 6,
        /// These two come with what is at both ends of the bindings.
        BindingsFrom(Name) = 7,
        BindingsTo(Destination) = 8,
    }
}

impl VirtualHost {
    /// A state that is fit only to be saved as an outline.
    pub(in crate::machine) fn narrowed_to(&self, subject: &Subject) -> Self {
        let mut part = Self { policies: self.policies.clone(), ..Self::default() };
        match subject {
            Subject::Everything => return self.clone(),
            Subject::Policies => {}
            Subject::Queues => part.queues = self.queues.clone(),
            Subject::TheseQueues(names) => names.iter().for_each(|name| _ = part.copy_queue(self, name)),
            Subject::Exchanges => self.exchanges.keys().for_each(|name| _ = part.copy_exchange(self, name)),
            Subject::Exchange(name) => _ = part.copy_exchange(self, name),
            Subject::BindingsFrom(name) => self.bindings_from(name).for_each(|it| _ = part.copy_binding(self, it)),
            Subject::BindingsTo(destination) => {
                part.copy_destination(self, destination);
                self.bindings_to(destination).for_each(|binding| _ = part.copy_binding(self, binding));
            }
        }
        part
    }

    fn copy_queue(&mut self, from: &Self, name: &Name) -> Option<Target> {
        let id = *from.queue_ids.get(name)?;
        self.queues.0.insert(id, from.queues.0.get(&id)?.clone());
        Some(Target::Queue(id))
    }

    fn copy_exchange(&mut self, from: &Self, name: &Name) -> Option<Target> {
        if !self.exchanges.contains_key(name) {
            self.exchanges.insert(name.clone(), Arc::new(from.exchanges.get(name)?.without_bindings()?));
            if let count @ 1.. = from.delayed_in(name) {
                self.postponed.restore_count(name.clone(), count);
            }
        }
        Some(Target::Exchange(name.clone()))
    }

    fn copy_destination(&mut self, from: &Self, destination: &Destination) -> Option<Target> {
        match destination {
            Destination::Queue(name) => self.copy_queue(from, name),
            Destination::Exchange(name) => self.copy_exchange(from, name),
        }
    }

    fn copy_binding(&mut self, from: &Self, Binding { source, destination, key, arguments }: Binding) -> Option<()> {
        let target = self.copy_exchange(from, &source).and(self.copy_destination(from, &destination))?;
        Arc::make_mut(self.exchanges.get_mut(&source)?).insert_binding(key, target, arguments);
        Some(())
    }
}
