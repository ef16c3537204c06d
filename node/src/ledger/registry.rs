//! The layout of `registry.redb`, which has the saved views and is only a cache.
//!
//! It is a file of its own so that a start can load it while `db.redb` is being checked. Each save has a random
//! edition, and counts only if `db.redb` names that, so either file can be lost or restored without the other.

use std::collections::BTreeMap;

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
    views::SavedView,
};

/// By org, the format version of its pages and their edition.
const EDITIONS: TableDefinition<[u8; 32], (u32, u64)> = TableDefinition::new("editions");

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Edition(pub u64);

pub struct Registry(Database);

impl Registry {
    pub fn open(database: &OpenDatabase) -> Result<Self> {
        let registry = Self(database().doing("open registry.redb")?);
        if registry.read(|tables| Ok(tables.list_tables()?.next().is_none()))? {
            registry.write(|_, _| Ok(()))?;
        }
        Ok(registry)
    }

    fn read<T>(&self, look: impl FnOnce(redb::ReadTransaction) -> anyhow::Result<T>) -> Result<T> {
        self.0.begin_read().map_err(Into::into).and_then(look).doing("read registry.redb")
    }

    fn write(
        &self,
        change: impl FnOnce(
            &mut redb::Table<'_, [u8; 32], (u32, u64)>,
            &mut ShelfWriter<'_>,
        ) -> anyhow::Result<()>,
    ) -> Result<()> {
        let commit = || -> anyhow::Result<()> {
            let tables = self.0.begin_write()?;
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

    /// None if nothing is saved, or it is damaged.
    pub fn load(&self, org: OrgId) -> Option<(Edition, SavedView)> {
        let load = || {
            let edition = self.edition(org)?;
            edition.map(|edition| anyhow::Ok((edition, SavedView::load(&self.shelf(org)?)?))).transpose()
        };
        load().inspect_err(|why| tracing::debug!("the saved registry of {org} will not do: {why}")).ok()?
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

    /// Removes the pages of all other orgs, and gives their room back to the disk.
    pub fn keep_only(&mut self, is_kept: impl Fn(OrgId) -> bool) -> Result<()> {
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
        self.0.compact(CompactionMode::Balanced).map(drop).doing("shrink registry.redb")
    }
}
