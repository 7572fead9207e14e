//! The part of a virtual host that a read is about, which is all that a node without a replica has to fetch.

use super::VirtualHost;
use crate::Name;
use crate::kinds::kinds;
use crate::log::{Binding, Destination};
use crate::machine::topology::Target;

kinds! {
    /// Every subject includes the policies.
    #[derive(Clone, Debug)]
    pub enum Subject {
        Everything = 1,
        Policies = 2,
        Queues = 3,
        TheseQueues(Vec<Name>) = 4,
        Exchanges = 5,
        Exchange(Name) = 6,
        /// The two subjects for bindings include what is at both ends of the bindings.
        BindingsFrom(Name) = 7,
        BindingsTo(Destination) = 8,
    }
}

impl VirtualHost {
    /// The part of the state that the subject covers. It is fit only to be saved as a topology summary.
    pub(in crate::machine) fn narrowed_to(&self, subject: &Subject) -> Self {
        let mut part = Self { topology: self.topology.with_only_policies(), ..Self::default() };
        match subject {
            Subject::Everything => return self.clone(),
            Subject::Policies => {}
            Subject::Queues => part.queues = self.queues.clone(),
            Subject::TheseQueues(names) => names.iter().for_each(|name| _ = part.queues.share(&self.queues, name)),
            Subject::Exchanges => {
                self.topology.exchanges().for_each(|(name, _)| _ = part.topology.share_exchange(&self.topology, name))
            }
            Subject::Exchange(name) => _ = part.topology.share_exchange(&self.topology, name),
            Subject::BindingsFrom(name) => self.bindings_from(name).for_each(|it| _ = part.copy_binding(self, it)),
            Subject::BindingsTo(destination) => {
                part.copy_destination(self, destination);
                self.bindings_to(destination).for_each(|binding| _ = part.copy_binding(self, binding));
            }
        }
        part
    }

    fn copy_destination(&mut self, from: &Self, destination: &Destination) -> Option<Target> {
        match destination {
            Destination::Queue(name) => self.queues.share(&from.queues, name).map(Target::Queue),
            Destination::Exchange(name) => self.topology.share_exchange(&from.topology, name),
        }
    }

    fn copy_binding(&mut self, from: &Self, Binding { source, destination, key, arguments }: Binding) -> Option<()> {
        let target =
            self.topology.share_exchange(&from.topology, &source).and(self.copy_destination(from, &destination))?;
        self.topology.share_binding(&source, key, target, arguments)
    }
}
