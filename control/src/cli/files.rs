//! The commands that read and write files.

use std::{
    ffi::{OsStr, OsString},
    fs::{self, File, Permissions},
    io::{self, Read, Write},
    os::unix::{ffi::OsStrExt, fs::PermissionsExt},
    path::{Path, PathBuf},
};

use bytes::Bytes;
use futures::{Stream, TryStreamExt, stream};
use sha2::{Digest, Sha256};
use surety_proto::{api, merkle::CHUNK_BYTES, path, text::from_fields};
use tokio::{sync::mpsc, task::spawn_blocking};

use super::{
    args::{FileCommand, RestoreArgs},
    progress::{self, follow},
    run::{Output, fields, output, real_path, scope},
    show::{Got, Repaired, Restored},
};
use crate::{
    client::{Client, shown},
    failure::{Exit, Failure},
};

/// Chunks on their way between the disk and the network.
const QUEUED_CHUNKS: usize = 4;

pub async fn run(command: FileCommand, client: Client, json: bool) -> Result<Output, Failure> {
    match command {
        FileCommand::Get { output: None, .. } if json => {
            Err(Exit::Usage.because("with --json, stdout is for the result; give -o OUT"))
        }
        FileCommand::Get { file, output: out } => match get(file, out, client).await? {
            Some(got) => output(&got, json),
            None => Ok(Output { stdout: String::new(), aside: String::new(), exit: Exit::Done }),
        },
        FileCommand::Put { local, file, wait } => output(&put(local, file, wait, client).await?, json),
        FileCommand::History { file } => output(&history(file, client).await?, json),
        FileCommand::Restore(arguments) => {
            restored(follow(client.admin().restore(arguments.request()?).await?).await?, json)
        }
        FileCommand::Repair { scope: named } => {
            let (scope, scope_raw) = scope(Some(named))?;
            output(
                &Repaired(
                    follow(client.copies().repair(api::RepairRequest { scope, scope_raw }).await?).await?,
                ),
                json,
            )
        }
    }
}

impl RestoreArgs {
    pub fn request(self) -> Result<api::RestoreRequest, Failure> {
        let ((scope, scope_raw), (dir, dir_raw)) = (scope(Some(self.scope))?, fields(&real_path(&self.dir)?));
        let at = self
            .at
            .map(|at| prost_types::Timestamp { seconds: at.as_second(), nanos: at.subsec_nanosecond() });
        Ok(api::RestoreRequest { scope, scope_raw, dir, dir_raw, at, overwrite: self.overwrite })
    }
}

pub fn restored(result: api::TreeResult, json: bool) -> Result<Output, Failure> {
    output(&Restored(result), json)
}

fn meter(activity: &'static str, bytes_total: u64) -> impl FnMut(usize) {
    let (bar, mut done) = (
        progress::bar(),
        api::Progress { activity: activity.to_owned(), files_total: 1, bytes_total, ..Default::default() },
    );
    move |bytes| {
        done.bytes_done += bytes as u64;
        progress::draw(&bar, &done)
    }
}

/// Writes the chunks to `out`. A file gets its name only once it is whole and has the right SHA-256.
fn save(
    mut chunks: mpsc::Receiver<Bytes>,
    sha256: &str,
    out: Option<&Path>,
    may_replace: bool,
) -> io::Result<()> {
    let mut copy = |to: &mut dyn Write| {
        let mut hasher = Sha256::new();
        while let Some(chunk) = chunks.blocking_recv() {
            hasher.update(&chunk);
            to.write_all(&chunk)?;
        }
        if hex::encode(hasher.finalize()) == sha256 {
            to.flush()
        } else {
            Err(io::Error::other("the bytes that came are not the file's"))
        }
    };
    let Some(out) = out else { return copy(&mut io::stdout().lock()) };
    let before = out.metadata().ok();
    if before.as_ref().is_some_and(|before| !before.is_file()) {
        return copy(&mut File::options().write(true).open(out)?);
    }
    let (out, mode) = (
        out.canonicalize().or_else(|_| std::path::absolute(out))?,
        before.map_or(Permissions::from_mode(0o666), |before| before.permissions()),
    );
    let mut draft = tempfile::Builder::new()
        .prefix(".surety-")
        .permissions(mode)
        .tempfile_in(out.parent().unwrap_or(&out))?;
    copy(&mut draft)?;
    draft.as_file().sync_all()?;
    Ok(if may_replace { draft.persist(out) } else { draft.persist_noclobber(out) }.map(drop)?)
}

async fn get(file: OsString, out: Option<PathBuf>, client: Client) -> Result<Option<Got>, Failure> {
    let (file, file_raw) = scope(Some(file))?;
    let file = client.registry().locate(api::LocateRequest { file, file_raw }).await?.into_inner();
    let name = Some(path::split(from_fields(&file.path, &file.path_raw)).1)
        .filter(|name| !name.is_empty())
        .unwrap_or(file.sha256.as_bytes());
    let request =
        api::ReadRequest { org: file.org.clone(), sha256: file.sha256.clone(), ..Default::default() };
    let parts = client.blobs().read(request).await?.into_inner().map_ok(|part| part.data);
    deliver(parts, name, file.sha256.clone(), file.size, out).await
}

/// Writes a file to `out`, or under its name if that is a folder. For stdout, it gives none.
pub(super) async fn deliver(
    mut parts: impl Stream<Item = Result<Bytes, tonic::Status>> + Unpin,
    name: &[u8],
    sha256: String,
    size: u64,
    out: Option<PathBuf>,
) -> Result<Option<Got>, Failure> {
    // Only a file that the user has named is replaced.
    let may_replace = !out.as_deref().is_some_and(Path::is_dir);
    let out = out
        .filter(|out| out != "-")
        .map(|out| if may_replace { out } else { out.join(OsStr::from_bytes(name)) });
    let ((sender, chunks), mut advance) = (mpsc::channel(QUEUED_CHUNKS), meter("reading", size));
    let saving = spawn_blocking({
        let (sha256, out) = (sha256.clone(), out.clone());
        move || save(chunks, &sha256, out.as_deref(), may_replace)
    });
    let receive = async move {
        while let Some(data) = parts.try_next().await? {
            advance(data.len());
            if sender.send(data).await.is_err() {
                break;
            }
        }
        Ok::<_, Failure>(())
    };
    let (received, saved) = (receive.await, saving.await.unwrap_or_else(|fault| Err(fault.into())));
    received?;
    match (saved, out) {
        (Err(cause), None) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(None),
        (Err(cause), out) => Err(Exit::Failed.because(format!(
            "cannot write {}: {cause}",
            out.map_or("to stdout".to_owned(), |out| shown(&out))
        ))),
        (Ok(()), out) => Ok(out.map(|out| Got { output: shown(&out), sha256, size })),
    }
}

/// Sends the file's parts. The last one, without which nothing is stored, goes only if the file held still.
fn send(
    local: &Path,
    mut part: api::WriteRequest,
    parts: &mpsc::Sender<api::WriteRequest>,
) -> io::Result<()> {
    let file = File::open(if local == "-" { Path::new("/dev/stdin") } else { local })?;
    let before = file.metadata()?;
    if before.is_file() {
        (part.modified_at, part.executable) =
            (Some(before.modified()?.into()), before.permissions().mode() & 0o100 != 0);
    }
    let mut advance = meter("writing", before.len());
    loop {
        let mut data = Vec::with_capacity(CHUNK_BYTES);
        advance((&file).take(CHUNK_BYTES as u64).read_to_end(&mut data)?);
        let (last, after) = (data.len() < CHUNK_BYTES, file.metadata()?);
        if before.is_file() && (after.len(), after.modified()?) != (before.len(), before.modified()?) {
            return Err(io::Error::other("it changed while it was read"));
        }
        if parts
            .blocking_send(api::WriteRequest { data: data.into(), last, ..std::mem::take(&mut part) })
            .is_err()
            || last
        {
            return Ok(());
        }
    }
}

async fn put(
    local: PathBuf,
    mut name: OsString,
    wait: bool,
    client: Client,
) -> Result<api::WriteResponse, Failure> {
    if local.as_os_str() != "-" {
        let unusable = |cause: io::Error| {
            if cause.kind() == io::ErrorKind::NotFound { Exit::NotFound } else { Exit::Failed }
                .because(format!("cannot read {}: {cause}", shown(&local)))
        };
        if fs::metadata(&local).map_err(unusable)?.is_dir() {
            return Err(Exit::Usage.because(format!("{} is a folder; `surety hold` adds one", shown(&local))));
        }
        name.extend(local.file_name().filter(|_| name.as_bytes().ends_with(b"/")));
    }
    let ((file, file_raw), (sender, mut parts)) = (fields(name.as_ref()), mpsc::channel(QUEUED_CHUNKS));
    let (first, (outcome, mut sent)) =
        (api::WriteRequest { file, file_raw, ..Default::default() }, tokio::sync::oneshot::channel());
    // A thread of its own, since a read of stdin may never end.
    std::thread::spawn(move || {
        outcome.send(
            send(&local, first, &sender).map_err(|cause| format!("cannot read {}: {cause}", shown(&local))),
        )
    });
    let stored = client.blobs().write(stream::poll_fn(move |context| parts.poll_recv(context))).await;
    sent.try_recv().unwrap_or(Ok(())).map_err(|fault| Exit::Failed.because(fault))?;
    let mut stored = stored?.into_inner();
    if wait && !stored.at_policy {
        let _ = writeln!(
            io::stderr(),
            "Stored. Waiting for policy, which `surety policy check` explains; Ctrl-C leaves it stored."
        );
        let request = api::WaitForPolicyRequest { org: stored.org.clone(), sha256: stored.sha256.clone() };
        (stored.verified, stored.at_policy) =
            (client.blobs().wait_for_policy(request).await?.get_ref().verified, true);
    }
    Ok(stored)
}

async fn history(file: OsString, client: Client) -> Result<api::HistoryResponse, Failure> {
    let ((file, file_raw), mut all) = (scope(Some(file))?, api::HistoryResponse::default());
    loop {
        let request = api::HistoryRequest {
            file: file.clone(),
            file_raw: file_raw.clone(),
            page_token: all.next_page_token,
        };
        let page = client.registry().history(request).await?.into_inner();
        all.versions.extend(page.versions);
        all = api::HistoryResponse { versions: all.versions, ..page };
        if all.next_page_token.is_empty() {
            return Ok(all);
        }
    }
}
