//! The certificate that the API is served with: the user's, or one that clients pin.

use std::{
    fs,
    net::SocketAddr,
    path::{Path, PathBuf},
};

use rustls::{
    crypto::ring,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::CertifiedKey,
};

use super::Home;
use crate::error::{Doing, Error, Result, shown};

/// The generated key and its certificate, in one file so that they are made in one step.
const GENERATED: &str = "api_tls_key.pem";
/// What is being served, for clients to pin. It is there only while the API has TLS.
const SERVED: &str = surety_proto::door::API_CERTIFICATE_FILE;

/// As PEM.
pub struct Certificate {
    pub chain: Vec<u8>,
    pub key: Vec<u8>,
}

impl Certificate {
    #[expect(deprecated, reason = "ring is the provider that the peer link and tonic use")]
    fn check(&self) -> Result<(), String> {
        let chain = CertificateDer::pem_slice_iter(&self.chain).collect::<Result<Vec<_>, _>>();
        let chain = chain.ok().filter(|chain| !chain.is_empty()).ok_or("there is no PEM certificate")?;
        let key = PrivateKeyDer::from_pem_slice(&self.key)
            .map_err(|_| "there is no PEM private key without a passphrase")?;
        CertifiedKey::from_der(chain, key, &ring::default_provider())
            .map(drop)
            .map_err(|fault| fault.to_string())
    }

    /// The certificates alone, although their file may hold the key too.
    fn public_part(&self) -> String {
        let chain = CertificateDer::pem_slice_iter(&self.chain).flatten();
        pem::encode_many(&chain.map(|der| pem::Pem::new("CERTIFICATE", der.to_vec())).collect::<Vec<_>>())
    }
}

/// The names are for clients that check them even of a certificate that they pin.
fn generate(address: SocketAddr) -> Result<Vec<u8>> {
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let own = Some(address.ip()).filter(|ip| !ip.is_unspecified()).map(|ip| ip.to_string());
    let names = ["surety", "localhost", "127.0.0.1", "::1", &host]
        .map(str::to_owned)
        .into_iter()
        .filter(|name| name.is_ascii());
    let made = rcgen::generate_simple_self_signed(names.chain(own).collect::<Vec<_>>())
        .doing("make a certificate")?;
    Ok((made.signing_key.serialize_pem() + &made.cert.pem()).into_bytes())
}

impl Home {
    /// None if the API listens on loopback and the user gave no certificate.
    pub fn certificate(
        &self,
        address: SocketAddr,
        given: Option<&(PathBuf, PathBuf)>,
    ) -> Result<Option<Certificate>> {
        let read = |file: &Path| {
            fs::read(file).map_err(|cause| Error::Invalid(format!("cannot read {}: {cause}", shown(file))))
        };
        let (certificate, source) = match given {
            Some((chain, key)) => (
                Certificate { chain: read(chain)?, key: read(key)? },
                format!("{} and {}", shown(chain), shown(key)),
            ),
            None if address.ip().is_loopback() => {
                self.remove(SERVED);
                return Ok(None);
            }
            None => {
                let both = self.read_or_create(GENERATED, || generate(address))?;
                (Certificate { chain: both.clone(), key: both }, self.name_of(GENERATED))
            }
        };
        certificate
            .check()
            .map_err(|fault| Error::Invalid(format!("cannot serve TLS with {source}: {fault}")))?;
        self.write(SERVED, certificate.public_part().as_bytes())?;
        Ok(Some(certificate))
    }
}
