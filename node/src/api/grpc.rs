//! The gRPC server. One check in front of all services, reflection and health
//! included, turns away any call without a valid token.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream::BoxStream};
use surety_proto::api::{
    admin_server::AdminServer, blobs_server::BlobsServer, copies_server::CopiesServer,
    ledger_server::LedgerServer, monitor_server::MonitorServer, possession_server::PossessionServer,
    registry_server::RegistryServer, shards_server::ShardsServer,
};
use surety_proto::{
    door::{FRAME_BYTES, ORG_HEADER, WINDOW_BYTES},
    events::{Event, Step},
};
use tokio::{net::TcpListener, sync::mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{
    Request, Response, Status,
    server::NamedService,
    service::InterceptorLayer,
    transport::{Identity, Server, ServerTlsConfig, server::TcpIncoming},
};

use super::Gate;
use crate::{
    activity::Meter,
    env::Tasks,
    error::{Doing, Error, Result},
    home::Certificate,
    inventory::TokenRole,
    ledger::Caller,
    ops::Ops,
};

const PROGRESS_EVERY: Duration = Duration::from_millis(100);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) type Reply<T> = Result<Response<T>, Status>;
pub(super) type Streamed<T> = BoxStream<'static, Result<T, Status>>;

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        match error {
            Error::Invalid(message) => Self::invalid_argument(message),
            Error::NotFound(message) => Self::not_found(message),
            Error::Unreachable(message) => Self::unavailable(message),
            Error::Denied(message) => Self::permission_denied(message),
            Error::Conflict(message) => Self::already_exists(message),
            Error::Lost(message) => Self::data_loss(message),
            Error::Failed(message) => Self::internal(message),
        }
    }
}

pub async fn serve_grpc(
    listener: TcpListener,
    certificate: Option<Certificate>,
    ops: Ops,
    gate: Gate,
    tasks: Tasks,
) -> Result<()> {
    let authenticate = move |mut request: Request<()>| {
        let caller = gate.admit(request.metadata().get("authorization").map(|value| value.as_bytes()));
        let refusal = || {
            Status::unauthenticated("the token is missing or wrong; the node's own is in its api_key file")
        };
        if matches!(caller, Some(Caller::Token(_, TokenRole::Metrics))) {
            return Err(Status::permission_denied("this token is good for /metrics only"));
        }
        let caller = caller.ok_or_else(refusal)?;
        let narrowed = request
            .metadata()
            .get(ORG_HEADER)
            .map_or(Some(caller), |org| caller.within(org.to_str().ok()?.parse().ok()?));
        request.extensions_mut().insert(
            narrowed.ok_or_else(|| Status::invalid_argument(format!("{ORG_HEADER} takes an org's id")))?,
        );
        Ok(request)
    };
    let (reporter, health) = tonic_health::server::health_reporter();
    let services = [
        AdminServer::<Api>::NAME,
        BlobsServer::<Api>::NAME,
        CopiesServer::<Api>::NAME,
        LedgerServer::<Api>::NAME,
        MonitorServer::<Api>::NAME,
        PossessionServer::<Api>::NAME,
        RegistryServer::<Api>::NAME,
        ShardsServer::<Api>::NAME,
    ];
    for service in services {
        reporter.set_service_status(service, tonic_health::ServingStatus::Serving).await;
    }
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(surety_proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let api = Arc::new(Api { ops, tasks });
    let (frame, window) = (Some(FRAME_BYTES), Some(WINDOW_BYTES));
    let mut server = Server::builder()
        .max_frame_size(frame)
        .initial_stream_window_size(window)
        .initial_connection_window_size(window);
    if let Some(Certificate { chain, key }) = certificate {
        let tls = ServerTlsConfig::new().identity(Identity::from_pem(chain, key)).timeout(HANDSHAKE_TIMEOUT);
        server = server.tls_config(tls).doing("set up TLS")?;
    }
    server
        .layer(InterceptorLayer::new(authenticate))
        .add_service(health)
        .add_service(reflection().build_v1().doing("set up reflection")?)
        .add_service(reflection().build_v1alpha().doing("set up reflection")?)
        .add_service(AdminServer::from_arc(api.clone()))
        .add_service(BlobsServer::from_arc(api.clone()))
        .add_service(CopiesServer::from_arc(api.clone()))
        .add_service(LedgerServer::from_arc(api.clone()))
        .add_service(MonitorServer::from_arc(api.clone()))
        .add_service(PossessionServer::from_arc(api.clone()))
        .add_service(ShardsServer::from_arc(api.clone()))
        .add_service(RegistryServer::from_arc(api))
        .serve_with_incoming(TcpIncoming::from(listener).with_nodelay(Some(true)))
        .await
        .doing("serve the API")
}

pub(super) struct Api {
    pub ops: Ops,
    tasks: Tasks,
}

pub(super) fn open<T>(request: Request<T>) -> Result<(Caller, T), Status> {
    let caller =
        request.extensions().get().copied().ok_or_else(|| Status::unauthenticated("no token was checked"))?;
    Ok((caller, request.into_inner()))
}

impl Api {
    /// Runs a long call until it is done or its client has gone. A client that stops
    /// reading misses progress, and holds up nothing.
    pub(super) fn with_progress<T, E, F>(
        &self,
        request: Request<T>,
        start: impl FnOnce(Ops, Caller, T, Arc<Meter>) -> F,
    ) -> Reply<Streamed<E>>
    where
        E: Event,
        F: Future<Output = Result<E::Result>> + Send + 'static,
    {
        let ((caller, request), meter) = (open(request)?, Arc::<Meter>::default());
        let (work, (events, stream)) =
            (start(self.ops.clone(), caller, request, meter.clone()), mpsc::channel(2));
        self.tasks.spawn(async move {
            let report = async {
                loop {
                    tokio::time::sleep(PROGRESS_EVERY).await;
                    let _ = events.try_send(Ok(E::from_step(Step::Progress(meter.progress()))));
                }
            };
            tokio::select! {
                biased;
                () = events.closed() => {}
                result = work => drop(events.send(result.map(Step::Result).map(E::from_step).map_err(Status::from)).await),
                () = report => {}
            }
        });
        Ok(Response::new(ReceiverStream::new(stream).boxed()))
    }
}
