//! Returns to the store the blobs that a removal had set aside. Only the lost database knew whether
//! they could be spared.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader},
    path::Path,
};

use surety_proto::{digest::Digester, merkle::CHUNK_BYTES};

use crate::{
    error::{Doing, Result, shown},
    storage::{ASIDE, Place, blob_path, drafts_of},
};

fn put_one_back(aside: &Path, store: &Place) -> io::Result<()> {
    let (mut file, mut digester) =
        (BufReader::with_capacity(CHUNK_BYTES, File::open(aside)?), Digester::default());
    while let data @ [_, ..] = file.fill_buf()? {
        let length = data.len();
        digester.update(data);
        file.consume(length);
    }
    let blob = store.locate(blob_path(digester.finish().0.hash).as_bytes());
    let folder = blob.parent().unwrap_or(&store.path);
    fs::create_dir_all(folder)?;
    if !blob.exists() {
        fs::rename(aside, &blob)?;
    }
    File::open(folder)?.sync_all()
}

/// A store whose disk is away is passed over. This blocks.
pub fn put_back(store: &Place) -> Result<()> {
    let files = fs::read_dir(drafts_of(store)).into_iter().flatten().flatten().map(|file| file.path());
    files
        .filter(|file| file.as_os_str().as_encoded_bytes().ends_with(ASIDE.as_bytes()))
        .try_for_each(|aside| put_one_back(&aside, store).doing(format_args!("put {} back", shown(&aside))))
}
