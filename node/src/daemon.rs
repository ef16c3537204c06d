//! `surety node`: the node on a real machine, from its data directory to a clean stop.

use std::{net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use futures::future::OptionFuture;
use surety_proto::{batch::Identity, ids::HolderId, ticket::Ticket};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    sync::oneshot,
    time::{sleep, timeout},
};

use crate::{
    api::{self, Gate},
    assemble, chores,
    env::{Env, IrohLink, Random, Tasks},
    error::{Doing, Error, Result, shown},
    evidence::Budget,
    home::{Certificate, Home, Options, Settings, Use},
    ledger::Caller,
    ops::Ops,
    rebuild::{self, Keeper},
    storage::Remote,
};

/// How long the start waits for a join, which then goes on in the background.
const JOIN_WAIT: Duration = Duration::from_secs(10);
const JOIN_RETRY: Duration = Duration::from_secs(5);
/// How long a stop waits to save what a bucket's budget has spent.
const SAVE_WAIT: Duration = Duration::from_secs(2);

/// What a process is to be: a node, or with a `remote` that bucket's manager.
pub struct Role {
    pub settings: Settings,
    pub remote: Option<Arc<dyn Remote>>,
}

/// Is ready once SIGINT or SIGTERM has come, from this call on.
pub fn stop_signal() -> Result<impl Future<Output = ()>> {
    let listen = |kind| signal(kind).doing("listen for signals");
    let (mut interrupt, mut terminate) = (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! { biased; _ = interrupt.recv() => {} _ = terminate.recv() => {} }
    })
}

/// Runs a node until SIGINT or SIGTERM.
pub async fn run(data: PathBuf, mut options: Options) -> Result<()> {
    for dir in options
        .store
        .iter_mut()
        .chain(options.hold.iter_mut().chain(&mut options.mirror).map(|placed| &mut placed.dir))
    {
        *dir = std::path::absolute(&*dir)
            .map_err(|cause| Error::Invalid(format!("cannot use a folder: {cause}")))?;
    }
    let prepare = async |home: Arc<Home>, _, tasks: Tasks| {
        let settings = tasks.blocking(move || {
            home.require_use(Use::Node)?;
            options.over(home.options()?, home.dir())
        });
        Ok(Role { settings: settings.await?, remote: None })
    };
    run_as(data, prepare).await
}

/// Opens the data directory, and runs as `prepare` says until SIGINT or SIGTERM.
pub async fn run_as(
    data: PathBuf,
    prepare: impl AsyncFnOnce(Arc<Home>, HolderId, Tasks) -> Result<Role>,
) -> Result<()> {
    let stopped = stop_signal()?;
    let (tasks, random) = (Tasks::on_threads(), Random::from_system());

    let keys = random.clone();
    let open = tasks.blocking(move || {
        let home = Home::open(&data)?;
        Ok::<_, Error>((home.identity(&keys)?, home.api_key(&keys)?, Arc::new(home)))
    });
    let (identity, api_key, home) = open.await?;
    let (mut open_link, mut budget) = (None, None);
    let work = async {
        let role = prepare(home.clone(), identity.id(), tasks.clone()).await?;
        let (reading, settings) = (home.clone(), role.settings.clone());
        let certificate =
            tasks.blocking(move || reading.certificate(settings.api, settings.tls.as_ref())).await?;
        let link = open_link.insert(bind_link(&home, &identity, &role.settings, &tasks).await?).clone();
        serve(
            &Env::real(random, tasks.clone(), link, home.databases()),
            home.clone(),
            identity,
            role,
            (api_key, certificate),
            &mut budget,
        )
        .await
    };
    let outcome = tokio::select! {
    biased;
    () = stopped => Ok(()),
    failure = work => failure,
    };
    tasks.blocking(move || home.withdraw_api_address()).await;
    OptionFuture::from(budget.as_ref().map(|budget| timeout(SAVE_WAIT, budget.save()))).await;
    tokio::join!(tasks.stop(), OptionFuture::from(open_link.as_ref().map(|link| link.close())));
    outcome.inspect(|()| tracing::info!("stopped"))
}

async fn serve(
    env: &Env,
    home: Arc<Home>,
    identity: Identity,
    Role { mut settings, remote }: Role,
    (api_key, certificate): (String, Option<Certificate>),
    budget: &mut Option<Arc<Budget>>,
) -> Result<()> {
    let api = listen(&mut settings.api, "api").await?;
    let metrics = listen(&mut settings.metrics, "metrics").await?;
    let id = identity.id();
    rebuild::make_database(env, home.clone(), &identity).await?;
    let ops = assemble::start(env, identity, &settings, home.clone(), remote).await?;
    budget.clone_from(&ops.status.budget);
    let spare = Keeper::start(ops.clone(), home.clone(), env.tasks.clone()).await?;
    if let Some(ticket) = settings.join.clone().filter(|ticket| !spare.awaits(|org, _| org == ticket.org)) {
        join(&ops, ticket, &env.tasks).await?;
    }
    if let Some(slug) = settings.create_org.as_ref().filter(|&slug| !spare.awaits(|_, own| own == slug)) {
        let (home, named) = (home.clone(), slug.clone());
        chores::found_org(&ops, slug, env.tasks.blocking(move || home.has_founded(&named)).await).await?;
    }
    env.tasks.spawn(chores::add_folders(ops.clone(), settings.folders.clone()));
    let (address, data) = (settings.api, shown(home.dir()));
    let _published = env.tasks.blocking(move || home.publish_api_address(address)).await?;
    let peers = itertools::join(env.link.addresses(), ", ");
    tracing::info!(
        "{} ({}) is ready: data in {data}, API on {address}, metrics on {}, peers on {peers}",
        settings.name,
        id.short(),
        settings.metrics
    );
    let gate = Gate::new(&api_key, ops.tokens.clone());
    let grpc = api::serve_grpc(api, certificate, ops.clone(), gate.clone(), env.tasks.clone());
    tokio::try_join!(grpc, api::serve_metrics(metrics, ops, gate, env.tasks.clone())).map(|_| ())
}

/// Binds `address`, and fills in its port if that was 0.
async fn listen(address: &mut SocketAddr, flag: &str) -> Result<TcpListener> {
    let listening = format!("listen on {address} (choose another address with --{flag})");
    let listener = TcpListener::bind(*address).await.doing(&listening)?;
    *address = listener.local_addr().doing(&listening)?;
    Ok(listener)
}

/// With port 0, the last port is tried first, so that nodes which all restart still find each other.
async fn bind_link(
    home: &Arc<Home>,
    identity: &Identity,
    settings: &Settings,
    tasks: &Tasks,
) -> Result<Arc<IrohLink>> {
    let bind = |address| {
        IrohLink::bind(
            identity,
            address,
            settings.default_peer_port,
            settings.advertise.clone(),
            settings.relay.clone(),
            tasks.clone(),
        )
    };
    let Some(any_port) = settings.peer.filter(|address| address.port() == 0) else {
        return bind(settings.peer).await;
    };
    let (reading, writing) = (home.clone(), home.clone());
    if let Some(port) = tasks.blocking(move || reading.last_peer_port()).await
        && let Ok(link) = bind(Some(SocketAddr::new(any_port.ip(), port))).await
    {
        return Ok(link);
    }
    let link = bind(Some(any_port)).await?;
    let port = link.port().unwrap_or_default();
    tasks.blocking(move || writing.save_peer_port(port)).await.map(|()| link)
}

/// Keeps trying while the inviting node is off. A refused ticket stops the start only
/// of a node that has no other org to serve.
async fn join(ops: &Ops, ticket: Ticket, tasks: &Tasks) -> Result<()> {
    if ops.orgs.has_joined(ticket.org).await {
        return Ok(());
    }
    let (first_try, outcome) = oneshot::channel();
    let (joining, mut first_try) = (ops.clone(), Some(first_try));
    tasks.spawn(async move {
        let activity = joining.status.activity();
        loop {
            let joined = joining.orgs.join(Caller::Operator, ticket.clone()).await.map(|_| ());
            first_try.take().map(|sender| sender.send(joined.clone()));
            let is_over = matches!(joined, Ok(()) | Err(Error::Denied(_)));
            activity.doing("join", if is_over { "done" } else { "trying again" });
            activity.ended("join", joined);
            if is_over {
                return;
            }
            sleep(JOIN_RETRY).await;
        }
    });
    match timeout(JOIN_WAIT, outcome).await {
        Ok(Ok(Err(refusal @ Error::Denied(_)))) if ops.orgs.list(Caller::Operator).await.orgs.is_empty() => {
            Err(refusal)
        }
        _ => Ok(()),
    }
}
