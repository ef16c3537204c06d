//! `surety serve`: its data directory is kept like a node's, and handed to the control plane.

use std::{net::TcpListener, path::PathBuf, sync::Arc};

use surety_control::{
    client::shown,
    failure::{Exit, Failure, off_runtime},
    gate::Gate,
    serve::{self, Options, TEMPLATE},
};
use surety_node::{
    daemon::stop_signal,
    env::Random,
    home::{Home, Use},
};

use crate::failure_of;

/// `usual` are the data directories that nodes have by default.
pub async fn run(data: PathBuf, options: Options, mut usual: Vec<PathBuf>) -> Result<(), Failure> {
    let stopped = stop_signal().map_err(failure_of)?;
    let open = off_runtime(move || {
        let home = Arc::new(
            Home::open(&data)
                .and_then(|home| home.require_use(Use::Serve).map(|()| home))
                .map_err(failure_of)?,
        );
        let file: Options = home.config(TEMPLATE, &["nodes"]).map_err(failure_of)?;
        // With no other node to ask, the first is waited for even if it is not there yet.
        let awaited = usual.first().cloned().filter(|_| file.nodes.is_empty());
        usual.retain(|dir| dir.exists() || Some(dir) == awaited.as_ref());
        let settings = options.over(file, home.dir(), usual)?;
        let certificate = home.certificate(settings.listen, settings.tls.as_ref()).map_err(failure_of)?;
        let (api_key, saving) = (home.api_key(&Random::from_system()).map_err(failure_of)?, home.clone());
        let save = Arc::new(move |tokens: &[u8]| saving.save_tokens(tokens).map_err(failure_of));
        let gate = Gate::new(&api_key, &home.tokens().map_err(failure_of)?, save)?;
        let bound =
            TcpListener::bind(settings.listen).and_then(|listener| Ok((listener.local_addr()?, listener)));
        let taken = |cause| {
            Exit::Failed.because(format!(
                "cannot listen on {} (choose another address with --listen): {cause}",
                settings.listen
            ))
        };
        Ok((bound.map_err(taken)?, certificate.map(|own| (own.chain, own.key)), gate, settings, home))
    });
    let ((address, listener), certificate, gate, settings, home) = open.await?;
    let (scheme, publishing) = (if certificate.is_some() { "https" } else { "http" }, home.clone());
    let ready = async move {
        let api_key = shown(&publishing.dir().join(surety_proto::door::API_KEY_FILE));
        let published =
            off_runtime(move || publishing.publish_api_address(address).map_err(failure_of)).await?;
        tracing::info!("the pages are at {scheme}://{address}; sign in with the token in {api_key}");
        Ok(published)
    };
    let outcome = tokio::select! {
        () = stopped => Ok(()),
        failure = serve::serve(listener, certificate, gate, settings, ready) => failure,
    };
    off_runtime(move || {
        home.withdraw_api_address();
        outcome
    })
    .await
}
