//! One file system: its inodes, the names that lead to them, and its free space.
//!
//! Creating, renaming or removing a name is atomic, and durable once a directory that it changed has been synced.
//! A power cut keeps some of the other changes: those of one directory in their order, and a move between two
//! directories only with all that came before it. POSIX promises less. ext4 and XFS keep all such changes in order.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::ops::Range;
use std::path::{Component, Path};
use std::sync::Arc;

use rustix::io::Errno;

use super::Loss;
use super::pages::{FileData, PAGE, Sparse, WHOLE_FILE};
use crate::simulation::io::clock::wall_now;
use crate::simulation::io::random::{self, below, chance};

pub type InodeId = u64;
const ROOT: InodeId = 0;
pub const BLOCKS: u64 = (64 << 30) / PAGE;

/// What tells a file or a directory from a copy of it.
#[derive(Clone, Copy)]
pub struct Identity {
    pub number: u64,
    /// In nanoseconds since the Unix epoch.
    pub created: u64,
}

impl Identity {
    fn new() -> Self {
        Self { number: random::u64(), created: wall_now_ns() }
    }
}

pub fn wall_now_ns() -> u64 {
    wall_now().duration_since(std::time::UNIX_EPOCH).map_or(0, |since| since.as_nanos() as u64)
}

#[derive(Clone, Default)]
struct Directory {
    cached: BTreeMap<OsString, InodeId>,
    durable: BTreeMap<OsString, InodeId>,
}

#[derive(Clone)]
enum Body {
    File(FileData),
    Directory(Directory),
}

#[derive(Clone)]
struct Inode {
    identity: Identity,
    body: Body,
    links: Links,
    descriptors: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Links {
    Named,
    /// A power cut may bring its name back.
    Unlinked,
    DurablyUnlinked,
}

/// An entry of a directory.
type Name = (InodeId, OsString);

/// A change of names that is not durable.
#[derive(Clone)]
struct NameChange {
    number: u64,
    entries: Vec<(Name, Option<InodeId>)>,
    unlinks: Option<InodeId>,
    /// Those of the directory's files that came before it, and so become durable with it.
    truncations: Vec<(InodeId, u64)>,
}

impl NameChange {
    fn dirs(&self) -> impl Iterator<Item = InodeId> {
        self.entries.iter().map(|((dir, _), _)| *dir)
    }
}

/// A copy of a file, or of a directory with all in it.
#[derive(Clone)]
pub struct Backup {
    identity: Identity,
    /// `None` for a directory.
    bytes: Option<Sparse>,
    children: Vec<(OsString, Backup)>,
}

impl Backup {
    pub(super) fn file(bytes: &[u8]) -> Self {
        let identity = Identity::new();
        let mut data = FileData::empty(identity.created);
        data.write(bytes, 0, identity.created);
        Self { identity, bytes: Some(data.visible().clone()), children: Vec::new() }
    }

    pub(super) fn empty_directory() -> Self {
        Self { identity: Identity::new(), bytes: None, children: Vec::new() }
    }

    pub(super) fn with_new_inodes(&self) -> Self {
        let children = self.children.iter().map(|(name, child)| (name.clone(), child.with_new_inodes()));
        Self { identity: Identity::new(), bytes: self.bytes.clone(), children: children.collect() }
    }
}

/// Its paths are relative to its root.
#[derive(Clone)]
pub struct Volume {
    inodes: BTreeMap<InodeId, Arc<Inode>>,
    last_inode: InodeId,
    /// In order.
    pending: Vec<NameChange>,
    last_change: u64,
    /// Blocks that something other than its files takes.
    ballast: u64,
}

impl Volume {
    pub fn new() -> Self {
        let body = Body::Directory(Directory::default());
        let root = Inode { identity: Identity::new(), body, links: Links::Named, descriptors: 0 };
        Self {
            inodes: [(ROOT, root.into())].into(),
            last_inode: ROOT,
            pending: Vec::new(),
            last_change: 0,
            ballast: 0,
        }
    }

    fn inode_mut(&mut self, id: InodeId) -> &mut Inode {
        Arc::make_mut(self.inodes.get_mut(&id).expect("an inode lasts while it has a name or a descriptor"))
    }

    pub fn identity(&self, id: InodeId) -> Identity {
        self.inodes[&id].identity
    }

    pub fn file(&self, id: InodeId) -> Result<&FileData, Errno> {
        if let Body::File(data) = &self.inodes[&id].body { Ok(data) } else { Err(Errno::ISDIR) }
    }

    pub fn file_mut(&mut self, id: InodeId) -> Result<&mut FileData, Errno> {
        if let Body::File(data) = &mut self.inode_mut(id).body { Ok(data) } else { Err(Errno::ISDIR) }
    }

    fn each_file(&mut self, mut act: impl FnMut(&mut FileData)) {
        for inode in self.inodes.values_mut() {
            if let Body::File(data) = &mut Arc::make_mut(inode).body {
                act(data);
            }
        }
    }

    pub fn entries(&self, id: InodeId) -> Result<&BTreeMap<OsString, InodeId>, Errno> {
        if let Body::Directory(dir) = &self.inodes[&id].body { Ok(&dir.cached) } else { Err(Errno::NOTDIR) }
    }

    pub fn find(&self, path: &Path) -> Result<InodeId, Errno> {
        let step =
            |dir, name: Component| self.entries(dir)?.get(name.as_os_str()).copied().ok_or(Errno::NOENT);
        path.components().try_fold(ROOT, step)
    }

    /// The entry that `path` names in its directory, and its inode if it has one.
    fn find_name(&self, path: &Path) -> Result<(Name, Option<InodeId>), Errno> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::BUSY)?;
        let dir = self.find(parent)?;
        Ok(((dir, name.to_owned()), self.entries(dir)?.get(name).copied()))
    }

    pub fn free_blocks(&self) -> u64 {
        let live = self.inodes.values().filter(|inode| inode.links == Links::Named || inode.descriptors > 0);
        let used = live.map(|inode| if let Body::File(data) = &inode.body { data.blocks() } else { 1 });
        BLOCKS.saturating_sub(self.ballast + used.sum::<u64>())
    }

    /// As [`Self::free_blocks`], without the sum where no write can run out of room.
    pub fn room(&self) -> u64 {
        if self.ballast > 0 { self.free_blocks() } else { BLOCKS }
    }

    /// Takes all the free blocks but `left`.
    pub fn fill(&mut self, left: u64) {
        self.ballast = 0;
        self.ballast = self.free_blocks().saturating_sub(left);
    }

    pub fn create_file(&mut self, path: &Path) -> Result<InodeId, Errno> {
        self.create(path, Body::File(FileData::empty(wall_now_ns())))
    }

    pub fn create_dir(&mut self, path: &Path) -> Result<InodeId, Errno> {
        self.create(path, Body::Directory(Directory::default()))
    }

    fn create(&mut self, path: &Path, body: Body) -> Result<InodeId, Errno> {
        if self.find(path).is_ok() {
            return Err(Errno::EXIST);
        }
        let (name, _) = self.find_name(path)?;
        // An empty file takes no block.
        if matches!(body, Body::Directory(_)) && self.room() == 0 {
            return Err(Errno::NOSPC);
        }
        let id = self.add_inode(Identity::new(), body);
        self.change(vec![(name, Some(id))], None);
        Ok(id)
    }

    fn add_inode(&mut self, identity: Identity, body: Body) -> InodeId {
        self.last_inode += 1;
        self.inodes
            .insert(self.last_inode, Inode { identity, body, links: Links::Named, descriptors: 0 }.into());
        self.last_inode
    }

    pub fn remove(&mut self, path: &Path, is_dir: bool) -> Result<(), Errno> {
        let (name, id) = self.find_name(path)?;
        self.check_removable(id.ok_or(Errno::NOENT)?, is_dir)?;
        self.change(vec![(name, None)], id);
        Ok(())
    }

    fn check_removable(&self, id: InodeId, as_dir: bool) -> Result<(), Errno> {
        match as_dir {
            true if !self.entries(id)?.is_empty() => Err(Errno::NOTEMPTY),
            true => Ok(()),
            false => self.file(id).map(drop),
        }
    }

    pub fn rename(&mut self, from: &Path, to: &Path) -> Result<(), Errno> {
        let ((old_name, moved), (new_name, replaced)) = (self.find_name(from)?, self.find_name(to)?);
        let id = moved.ok_or(Errno::NOENT)?;
        if to.starts_with(from) {
            return if to == from { Ok(()) } else { Err(Errno::INVAL) };
        }
        if let Some(replaced) = replaced {
            self.check_removable(replaced, self.entries(id).is_ok())?;
        }
        self.change(vec![(old_name, None), (new_name, moved)], replaced);
        Ok(())
    }

    fn change(&mut self, entries: Vec<(Name, Option<InodeId>)>, unlinks: Option<InodeId>) {
        for ((dir, name), id) in &entries {
            self.set_entry(*dir, name, *id, |dir| &mut dir.cached);
        }
        if let Some(id) = unlinks {
            self.inode_mut(id).links = Links::Unlinked;
        }
        self.last_change += 1;
        let files = entries.iter().flat_map(|((dir, _), _)| self.entries(*dir)).flat_map(BTreeMap::values);
        let truncations =
            files.filter_map(|id| Some((*id, self.file(*id).ok()?.pending_truncation()?))).collect();
        self.pending.push(NameChange { number: self.last_change, entries, unlinks, truncations });
    }

    /// The directory itself may be gone for good.
    fn set_entry(
        &mut self,
        dir: InodeId,
        name: &OsStr,
        id: Option<InodeId>,
        side: fn(&mut Directory) -> &mut BTreeMap<OsString, InodeId>,
    ) {
        if let Some(Inode { body: Body::Directory(dir), .. }) = self.inodes.get_mut(&dir).map(Arc::make_mut) {
            match id {
                Some(id) => side(dir).insert(name.to_owned(), id),
                None => side(dir).remove(name),
            };
        }
    }

    /// The number of the last change to a file's bytes, or to any name.
    pub fn last_change_of(&self, id: InodeId) -> u64 {
        self.file(id).map_or(self.last_change, FileData::last_change)
    }

    /// Makes the changes of a file or a directory durable, up to the one with this number, unless it `fails`. Returns
    /// how many of the file's syncs have failed.
    pub fn sync(&mut self, id: InodeId, up_to: u64, bytes: Range<u64>, fails: bool) -> u64 {
        match self.file_mut(id) {
            Ok(data) if fails => data.fail_sync(up_to, bytes),
            Ok(data) => data.sync(up_to, bytes),
            Err(_) if fails => {}
            Err(_) => self.commit(|change| change.number <= up_to && change.dirs().any(|dir| dir == id)),
        }
        if self.has(id) { self.file(id).map_or(0, FileData::failed_syncs) } else { 0 }
    }

    /// Makes the chosen changes durable, and the earlier ones that they depend on.
    fn commit(&mut self, mut is_chosen: impl FnMut(&NameChange) -> bool) {
        let (mut dirs, mut precedes_move, mut chosen) = (BTreeSet::new(), false, Vec::new());
        for change in std::mem::take(&mut self.pending).into_iter().rev() {
            if precedes_move || is_chosen(&change) || change.dirs().any(|dir| dirs.contains(&dir)) {
                precedes_move |= change.dirs().min() != change.dirs().max();
                dirs.extend(change.dirs().chain(change.unlinks));
                chosen.push(change);
            } else {
                self.pending.push(change);
            }
        }
        self.pending.reverse();
        for NameChange { entries, unlinks, truncations, .. } in chosen.into_iter().rev() {
            for (id, change) in truncations {
                if self.has(id) {
                    self.sync(id, change, 0..0, false);
                }
            }
            for ((dir, name), id) in entries {
                self.set_entry(dir, &name, id, |dir| &mut dir.durable);
            }
            if let Some(id) = unlinks {
                self.inode_mut(id).links = Links::DurablyUnlinked;
                self.free_if_unused(id);
            }
        }
    }

    fn free_if_unused(&mut self, id: InodeId) {
        let inode = &self.inodes[&id];
        if inode.links == Links::DurablyUnlinked && inode.descriptors == 0 {
            self.inodes.remove(&id);
        }
    }

    pub fn opened(&mut self, id: InodeId) {
        self.inode_mut(id).descriptors += 1;
    }

    pub fn closed(&mut self, id: InodeId) {
        self.inode_mut(id).descriptors -= 1;
        self.free_if_unused(id);
    }

    /// Every inode with the number of its last change, for a sync of the whole file system.
    pub fn last_changes(&self) -> Vec<(InodeId, u64)> {
        self.inodes.keys().map(|id| (*id, self.last_change_of(*id))).collect()
    }

    pub fn has(&self, id: InodeId) -> bool {
        self.inodes.contains_key(&id)
    }

    pub fn flush(&mut self) {
        self.commit(|_| true);
        self.each_file(|data| data.sync(data.last_change(), WHOLE_FILE));
    }

    pub fn evict(&mut self) {
        self.each_file(FileData::evict);
    }

    pub fn lose_power(&mut self, loss: Loss) {
        let oldest = self.pending.first().map_or(self.last_change, |change| change.number - 1);
        let last_in_order = oldest + below(self.last_change - oldest + 1);
        match (loss.for_one_file(), chance(0.5)) {
            (Loss::Everything, _) => {}
            (Loss::Nothing, _) => self.commit(|_| true),
            (Loss::Random, true) => self.commit(|change| change.number <= last_in_order),
            (Loss::Random, false) => self.commit(|_| chance(0.25)),
        }
        self.pending.clear();
        let (mut before, mut reached) = (std::mem::take(&mut self.inodes), vec![ROOT]);
        while let Some(id) = reached.pop() {
            let mut inode = Arc::unwrap_or_clone(before.remove(&id).expect("an inode has one name"));
            (inode.links, inode.descriptors) = (Links::Named, 0);
            match &mut inode.body {
                Body::File(data) => data.lose_power(loss),
                Body::Directory(dir) => {
                    dir.cached = dir.durable.clone();
                    reached.extend(dir.durable.values());
                }
            }
            self.inodes.insert(id, inode.into());
        }
    }

    pub fn copy(&self, id: InodeId) -> Backup {
        let entries = self.entries(id).into_iter().flatten();
        Backup {
            identity: self.identity(id),
            bytes: self.file(id).ok().map(|data| data.visible().clone()),
            children: entries.map(|(name, child)| (name.clone(), self.copy(*child))).collect(),
        }
    }

    /// Puts `tree`, or nothing, in the place of whatever is at `path`, durably and whatever the free space.
    pub fn replace(&mut self, path: &Path, tree: Option<&Backup>) -> Result<(), Errno> {
        let before = self.last_change;
        if path.file_name().is_some() {
            let (name, _) = self.find_name(path)?;
            self.replace_entry(name, tree);
        } else {
            self.replace_children(ROOT, tree.map_or(&[], |tree| &tree.children));
            self.inode_mut(ROOT).identity = tree.map_or(self.identity(ROOT), |tree| tree.identity);
        }
        self.commit(|change| change.number > before);
        Ok(())
    }

    fn replace_entry(&mut self, name: Name, tree: Option<&Backup>) {
        let old = self.entries(name.0).ok().and_then(|entries| entries.get(&name.1)).copied();
        if let Some(old) = old {
            self.replace_children(old, &[]);
        }
        let new = tree.map(|tree| {
            let body = match &tree.bytes {
                Some(bytes) => Body::File(FileData::durable(bytes.clone())),
                None => Body::Directory(Directory::default()),
            };
            let id = self.add_inode(tree.identity, body);
            self.replace_children(id, &tree.children);
            id
        });
        self.change(vec![(name, new)], old);
    }

    fn replace_children(&mut self, dir: InodeId, children: &[(OsString, Backup)]) {
        for name in self.entries(dir).cloned().unwrap_or_default().into_keys() {
            self.replace_entry((dir, name), None);
        }
        for (name, child) in children {
            self.replace_entry((dir, name.clone()), Some(child));
        }
    }
}
