//! What can still be read of one group's files, with or without its manifest.

use super::carve::carve;
use crate::error::At;
use crate::journal;
use crate::manifest::{MANIFEST, Manifest, Part, file_number};
use crate::mark::{MARK, Mark};
use crate::{Bodies, Disk, Error, Result, checkpoint, small_file};
use lockstep_protocol::Position;
use lockstep_protocol::log::Entry;
use lockstep_protocol::machine::Machine;
use lockstep_protocol::message::Span;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

pub(crate) struct GroupFiles<'a> {
    disk: &'a dyn Disk,
    /// Thin segments first, and then by age, so that a later one has the better copy of an entry. The journal is one.
    segments: Vec<(bool, u64, PathBuf)>,
    /// Which of the segments each entry is taken from.
    sources: BTreeMap<u64, usize>,
    /// The entries of the segment that was last read.
    carved: Option<(usize, BTreeMap<u64, Entry>)>,
    /// The latest checkpoint that is whole.
    pub checkpoint: Option<Machine>,
    /// How far the log is known to have reached.
    pub last_index: u64,
    pub is_end_unknown: bool,
}

impl<'a> GroupFiles<'a> {
    pub fn survey(disk: &'a dyn Disk, directory: &Path) -> Result<Self> {
        let mut files = Self {
            disk,
            segments: Vec::new(),
            sources: [].into(),
            carved: None,
            checkpoint: None,
            last_index: 0,
            is_end_unknown: false,
        };
        for name in unless_damaged(disk.list(directory).expected_at(directory))?.unwrap_or_default() {
            if name.ends_with(".journal") {
                let path = directory.join(&name);
                let carved = journal::carve(&read_tolerantly(&*disk.open(&path).at(&path)?).at(&path)?);
                files.segments.extend(carved.map(|(segment, _)| (true, segment, path)));
            }
            let (Some(number), path) = (file_number(&name), directory.join(&name)) else { continue };
            if name.ends_with(".log") || name.ends_with(".bodies") {
                files.segments.push((name.ends_with(".log"), number, path));
            } else if name.ends_with(".checkpoint")
                && let Some((machine, _)) = unless_damaged(checkpoint::read(disk, &path))?
                && files.checkpoint.as_ref().is_none_or(|best| best.position() < machine.position())
            {
                files.checkpoint = Some(machine);
            }
        }
        files
            .segments
            .sort_by_key(|(is_whole, number, path)| (*is_whole, *number, path.extension() != Some("log".as_ref())));
        let mark = unless_damaged(small_file::read::<Mark>(disk, &directory.join(MARK)))?;
        let manifest = unless_damaged(small_file::read::<Manifest>(disk, &directory.join(MANIFEST)))?;
        for source in 0..files.segments.len() {
            files.take_from(source, manifest.as_ref())?;
        }
        let is_here = |part: Part| files.segments.iter().any(|(_, _, path)| path.ends_with(part.name()));
        files.is_end_unknown =
            mark.is_none() && !manifest.as_ref().is_some_and(|it| it.open_part().is_none_or(is_here));
        // A replica that has lost its log may know the term that it had reached, and not the index.
        let reached = mark.map(|it| it.reached).filter(|it| it.index != Position::UNKNOWN.index);
        let known = [reached.map(|it| it.index), manifest.map(|it| it.base_index()), files.indexes().pop()];
        files.last_index = known.into_iter().flatten().max().unwrap_or(0);
        // Such a replica was still catching up after it had lost its log.
        files.is_end_unknown |= mark.is_some() && reached.is_none() && files.last_index > 0;
        Ok(files)
    }

    /// Makes a segment the source of its entries, except those that a later leader has replaced. They stay in the file.
    fn take_from(&mut self, source: usize, manifest: Option<&Manifest>) -> Result<()> {
        let number = self.segments[source].1;
        let part = manifest.and_then(|manifest| manifest.parts.iter().find(|part| part.file == number));
        let indexes = Vec::from_iter(self.read(source)?.range(..=part.map_or(u64::MAX, |it| it.last)).map(|it| *it.0));
        // Only bodies are needed of these entries, and a later thin segment has the right ones.
        let covered = self.checkpoint.as_ref().map_or(0, |machine| machine.position().index);
        for index in indexes {
            if index > covered || self.sources.get(&index).is_none_or(|known| self.segments[*known].1 <= number) {
                self.sources.insert(index, source);
            }
        }
        Ok(())
    }

    pub fn indexes(&self) -> Vec<u64> {
        self.sources.keys().copied().collect()
    }

    /// Returns an entry, if it is here with all its commands.
    pub fn whole(&mut self, index: u64) -> Result<Option<Entry>> {
        Ok(self.find(index)?.and_then(|(is_whole, entry)| is_whole.then_some(entry)))
    }

    pub fn bodies(&mut self, index: u64) -> Result<Option<Bodies>> {
        let bodies = |(is_whole, entry): (bool, Entry)| Bodies::new(Span::whole(index), entry.data, !is_whole);
        Ok(self.find(index)?.map(bodies))
    }

    fn find(&mut self, index: u64) -> Result<Option<(bool, Entry)>> {
        let Some(&source) = self.sources.get(&index) else { return Ok(None) };
        let is_whole = self.segments[source].0;
        Ok(self.read(source)?.get(&index).map(|entry| (is_whole, entry.clone())))
    }

    fn read(&mut self, source: usize) -> Result<&BTreeMap<u64, Entry>> {
        let carved = match self.carved.take().filter(|(known, _)| *known == source) {
            Some(carved) => carved,
            None => {
                let (_, number, path) = &self.segments[source];
                let bytes = read_tolerantly(&*self.disk.open(path).at(path)?).at(path)?;
                match path.extension().is_some_and(|kind| kind == "journal") {
                    true => (source, journal::carve(&bytes).unwrap_or_default().1),
                    false => (source, carve(*number, &bytes)),
                }
            }
        };
        Ok(&self.carved.insert(carved).1)
    }
}

/// Reads a file so that a bad sector loses only its own page.
fn read_tolerantly(file: &dyn crate::File) -> std::io::Result<Vec<u8>> {
    file.read_all().or_else(|_| {
        let mut bytes = vec![0; file.size()? as usize];
        for (page, offset) in bytes.chunks_mut(4096).zip((0..).step_by(4096)) {
            let _ = file.read(offset, page);
        }
        Ok(bytes)
    })
}

pub(super) fn unless_damaged<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error::Damaged { .. }) => Ok(None),
        result => result.map(Some),
    }
}
