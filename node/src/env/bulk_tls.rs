//! TLS 1.3 in which each side proves its holder key, as a raw public key (RFC 7250).

use std::sync::Arc;

use rustls::{
    CertificateError, ClientConfig, CommonState, DigitallySignedStruct, DistinguishedName, Error,
    PeerIncompatible, ServerConfig, SignatureScheme,
    client::{
        AlwaysResolvesClientRawPublicKeys, Resumption,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{CryptoProvider, ring, verify_tls13_signature_with_raw_key},
    pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime},
    server::{
        AlwaysResolvesServerRawPublicKeys, NoServerSessionStorage,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
    sign::CertifiedKey,
    version::TLS13,
};
use surety_proto::{batch::Identity, ids::HolderId};

const PROTOCOL: &[u8] = b"surety/bulk/1";
/// What DER puts before the 32 bytes of an Ed25519 key (RFC 8410).
const PUBLIC_KEY_HEAD: &[u8] = b"\x30\x2a\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00";
const PRIVATE_KEY_HEAD: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

pub(super) struct Keys {
    provider: Arc<CryptoProvider>,
    own: Arc<CertifiedKey>,
}

fn holder_with(key: &[u8]) -> Option<HolderId> {
    key.strip_prefix(PUBLIC_KEY_HEAD)?.try_into().ok()
}

/// Whose key the other end of a finished handshake has proved.
pub(super) fn proved(connection: &CommonState) -> Option<HolderId> {
    holder_with(connection.peer_certificates()?.first()?)
}

impl Keys {
    #[expect(deprecated, reason = "ring is the provider that QUIC and tonic use")]
    pub fn new(identity: &Identity) -> Result<Self, Error> {
        let cipher_suites = vec![ring::cipher_suite::TLS13_AES_128_GCM_SHA256];
        let provider = Arc::new(CryptoProvider { cipher_suites, ..ring::default_provider() });
        let private = PrivatePkcs8KeyDer::from([PRIVATE_KEY_HEAD, &identity.secret()].concat());
        let public = [PUBLIC_KEY_HEAD, &identity.id().0].concat();
        let own =
            CertifiedKey::new(vec![public.into()], provider.key_provider.load_private_key(private.into())?);
        Ok(Self { provider, own: own.into() })
    }

    fn verifier(&self, expected: Option<HolderId>) -> Arc<Verifier> {
        Arc::new(Verifier { provider: self.provider.clone(), expected })
    }

    /// It takes any key that is proved. Whether that is a member's is for the caller to ask.
    pub fn to_answer(&self) -> Result<ServerConfig, Error> {
        let mut config = ServerConfig::builder_with_provider(self.provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(self.verifier(None))
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(self.own.clone())));
        (config.alpn_protocols, config.session_storage) =
            (vec![PROTOCOL.into()], Arc::new(NoServerSessionStorage {}));
        Ok(config)
    }

    pub fn to_call(&self, peer: HolderId) -> Result<ClientConfig, Error> {
        let mut config = ClientConfig::builder_with_provider(self.provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(self.verifier(Some(peer)))
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(self.own.clone())));
        (config.alpn_protocols, config.resumption) = (vec![PROTOCOL.into()], Resumption::disabled());
        Ok(config)
    }
}

#[derive(Debug)]
struct Verifier {
    provider: Arc<CryptoProvider>,
    expected: Option<HolderId>,
}

impl Verifier {
    fn check(&self, key: &[u8]) -> Result<(), Error> {
        let fits =
            holder_with(key).is_some_and(|holder| self.expected.is_none_or(|expected| expected == holder));
        fits.ok_or(CertificateError::ApplicationVerificationFailure.into())
    }
}

/// Both of rustls's verifier traits ask for these.
macro_rules! signature_checks {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            key: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let algorithms = &self.provider.signature_verification_algorithms;
            verify_tls13_signature_with_raw_key(message, &key[..].into(), signature, algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(key).map(|()| ServerCertVerified::assertion())
    }

    signature_checks!();
}

impl ClientCertVerifier for Verifier {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(key).map(|()| ClientCertVerified::assertion())
    }

    signature_checks!();
}

#[cfg(test)]
mod tests {
    use tokio_rustls::{TlsAcceptor, TlsConnector};

    use super::*;

    fn identity(number: u8) -> Identity {
        Identity::from_secret(&[number; 32])
    }

    /// They show the public key of one holder, and sign as another.
    fn keys(shown: u8, signer: u8) -> Keys {
        let [shown, signer] = [shown, signer].map(|number| Keys::new(&identity(number)).unwrap());
        Keys { own: CertifiedKey::new(shown.own.cert.clone(), signer.own.key.clone()).into(), ..shown }
    }

    /// The caller means to reach holder 2. Gives whom the answering side takes it for.
    async fn meet(caller: Keys, answerer: Keys) -> Option<HolderId> {
        let (near, far) = tokio::io::duplex(1 << 16);
        let connector = TlsConnector::from(Arc::new(caller.to_call(identity(2).id()).unwrap()));
        let acceptor = TlsAcceptor::from(Arc::new(answerer.to_answer().unwrap()));
        let (_open, accepted) =
            tokio::join!(connector.connect("peer".try_into().unwrap(), near), acceptor.accept(far));
        proved(accepted.ok()?.get_ref().1)
    }

    #[tokio::test]
    async fn only_the_owners_of_both_keys_can_shake_hands() {
        assert_eq!(meet(keys(1, 1), keys(2, 2)).await, Some(identity(1).id()));
        assert_eq!(meet(keys(1, 3), keys(2, 2)).await, None);
        assert_eq!(meet(keys(1, 1), keys(2, 3)).await, None);
        assert_eq!(meet(keys(1, 1), keys(3, 3)).await, None);
    }
}
