//! The layout of `registry.redb`, which has the saved views and is only a cache.
//!
//! It is a file of its own so that a start can load it while `db.redb` is being checked. Each save has a random
//! edition, and counts only if `db.redb` names that, so either file can be lost or restored without the other.

use std::collections::BTreeMap;

use anyhow::Context;
use redb::{CompactionMode, Database, ReadableDatabase, ReadableTable, TableDefinition};
use serde::{Deserialize, Serialize};
use surety_proto::ids::OrgId;

use super::{
    shelves::{Book, ShelfReader, ShelfWriter},
    store::FORMAT_VERSION,
};
use crate::{
    env::OpenDatabase,
    error::{Doing, Result},
    tables::Page,
    views::{Coverage, SavedView},
};

/// By org, the format version of its pages and their edition.
const EDITIONS: TableDefinition<[u8; 32], (u32, u64)> = TableDefinition::new("editions");

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Edition(pub u64);

/// Whether saved pages go with the batches that are here.
pub type Fits<'a> = dyn Fn(Edition, &Coverage) -> bool + 'a;

pub struct Registry {
    open: OpenDatabase,
    /// None if it could not be opened, which only makes a start slower.
    database: Option<Database>,
}

impl Registry {
    pub fn open(open: &OpenDatabase) -> Self {
        let mut registry = Self { open: open.clone(), database: None };
        if let Err(error) = registry.keep_only(|_| true) {
            tracing::warn!("{error}");
        }
        registry
    }

    fn reopen(&mut self) -> Result<()> {
        if self.database.is_none() {
            self.database = Some((self.open)().doing("open registry.redb")?);
            if self.read(|tables| Ok(tables.list_tables()?.next().is_none()))? {
                self.write(|_, _| Ok(()))?;
            }
        }
        Ok(())
    }

    fn database(&self) -> anyhow::Result<&Database> {
        self.database.as_ref().context("it is not open")
    }

    fn read<T>(&self, look: impl FnOnce(redb::ReadTransaction) -> anyhow::Result<T>) -> Result<T> {
        self.database().and_then(|database| look(database.begin_read()?)).doing("read registry.redb")
    }

    fn write(
        &self,
        change: impl FnOnce(
            &mut redb::Table<'_, [u8; 32], (u32, u64)>,
            &mut ShelfWriter<'_>,
        ) -> anyhow::Result<()>,
    ) -> Result<()> {
        let commit = || -> anyhow::Result<()> {
            let tables = self.database()?.begin_write()?;
            change(&mut tables.open_table(EDITIONS)?, &mut ShelfWriter::open(&tables)?)?;
            Ok(tables.commit()?)
        };
        commit().doing("write to registry.redb")
    }

    /// The orgs that have pages. Those of another format version have no edition.
    pub fn editions(&self) -> Result<BTreeMap<OrgId, Option<Edition>>> {
        self.read(|tables| {
            let mut editions = BTreeMap::new();
            for row in tables.open_table(EDITIONS)?.iter()? {
                let (org, saved) = row?;
                let (format, edition) = saved.value();
                editions.insert(OrgId(org.value()), (format == FORMAT_VERSION).then_some(Edition(edition)));
            }
            Ok(editions)
        })
    }

    pub fn edition(&self, org: OrgId) -> Result<Option<Edition>> {
        Ok(self.editions()?.remove(&org).flatten())
    }

    pub fn shelf(&self, org: OrgId) -> Result<ShelfReader> {
        self.read(|tables| ShelfReader::open(&tables, Book::Org(org)))
    }

    /// None if nothing that fits is saved, or it is damaged.
    pub fn load(&self, org: OrgId, fits: &Fits<'_>) -> Option<(Edition, SavedView)> {
        let load = || {
            let edition = self.edition(org)?.context("there is none")?;
            anyhow::Ok((edition, SavedView::load(&self.shelf(org)?, |coverage| fits(edition, coverage))?))
        };
        load().inspect_err(|why| tracing::debug!("the saved registry of {org} will not do: {why}")).ok()
    }

    /// `pages` are those that changed, or with `is_whole` all.
    pub fn save(&self, org: OrgId, edition: Edition, pages: Vec<Page>, is_whole: bool) -> Result<()> {
        self.write(|editions, shelves| {
            if is_whole {
                shelves.wipe(Book::Org(org))?;
            }
            editions.insert(org.0, (FORMAT_VERSION, edition.0))?;
            pages.into_iter().try_for_each(|page| shelves.put(Book::Org(org), page))
        })
    }

    /// Opens the file if need be, removes the pages of all other orgs, and gives their room back to the disk.
    pub fn keep_only(&mut self, is_kept: impl Fn(OrgId) -> bool) -> Result<()> {
        // After a failed write, redb refuses all until it is opened again.
        self.reopen().and_then(|()| self.remove_others(is_kept)).inspect_err(|_| self.database = None)
    }

    fn remove_others(&mut self, is_kept: impl Fn(OrgId) -> bool) -> Result<()> {
        let others: Vec<_> = self.editions()?.into_keys().filter(|&org| !is_kept(org)).collect();
        if others.is_empty() {
            return Ok(());
        }
        self.write(|editions, shelves| {
            others.into_iter().try_for_each(|org| {
                editions.remove(org.0)?;
                shelves.wipe(Book::Org(org))
            })
        })?;
        let compact = |database: &mut Database| database.compact(CompactionMode::Balanced).map(drop);
        self.database.iter_mut().try_for_each(compact).doing("shrink registry.redb")
    }
}
