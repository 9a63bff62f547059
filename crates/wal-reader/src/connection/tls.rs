//! libpq's `sslmode` in terms of rustls.

use std::path::Path;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use sha2::{Digest, Sha256, Sha384, Sha512};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_rustls::TlsConnector;
use x509_cert::der::Decode;

use super::address::{Address, SslMode};
use super::{Server, Socket};
use crate::SourceError;
use crate::pace::Link;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Encryption {
    Disable,
    Prefer,
    Require,
}

/// A socket that is ready for the start-up message.
pub(crate) struct Channel {
    pub(super) socket: Socket,
    /// The data that binds a login to this TLS session.
    pub(super) binding: Option<Vec<u8>>,
    pub(super) link: Link,
}

pub(super) async fn secure(
    server: &Server,
    mut socket: Socket,
    encryption: Encryption,
) -> Result<Channel, SourceError> {
    if encryption == Encryption::Disable {
        return Ok(Channel { socket, binding: None, link: Link::Network });
    }
    let failed = |reason: String| SourceError::Tls { host: server.host.to_string(), reason };
    let mut request = bytes::BytesMut::new();
    postgres_protocol::message::frontend::ssl_request(&mut request);
    socket.write_all(&request).await?;
    match socket.read_u8().await? {
        b'S' => {}
        b'N' if encryption == Encryption::Prefer => {
            return Ok(Channel { socket, binding: None, link: Link::Network });
        }
        b'N' => return Err(failed("the server does not offer it".into())),
        _ => return Err(SourceError::Malformed("what answers on this port is not Postgres")),
    }
    let name = ServerName::try_from(server.host.name.clone())
        .map_err(|error| failed(error.to_string()))?;
    let stream = connector(&server.address)?.connect(name, socket).await.map_err(|error| {
        match error.kind() {
            std::io::ErrorKind::InvalidData => failed(error.to_string()),
            _ => error.into(),
        }
    })?;
    let binding =
        stream.get_ref().1.peer_certificates().and_then(|chain| server_end_point(chain.first()?));
    Ok(Channel { socket: Box::new(stream), binding, link: Link::Network })
}

/// RFC 5929's `tls-server-end-point`: the certificate under its signature's hash, or SHA-256 if that is weaker.
fn server_end_point(certificate: &[u8]) -> Option<Vec<u8>> {
    let algorithm = x509_cert::Certificate::from_der(certificate).ok()?.signature_algorithm.oid;
    // RSA first, then ECDSA.
    Some(match algorithm.to_string().strip_prefix("1.2.840.")? {
        "113549.1.1.5" | "113549.1.1.11" | "10045.4.1" | "10045.4.3.2" => {
            Sha256::digest(certificate).to_vec()
        }
        "113549.1.1.12" | "10045.4.3.3" => Sha384::digest(certificate).to_vec(),
        "113549.1.1.13" | "10045.4.3.4" => Sha512::digest(certificate).to_vec(),
        _ => return None,
    })
}

#[derive(Debug)]
struct Verifier {
    /// None where only encryption is asked for.
    trusted: Option<(Vec<CertificateDer<'static>>, RootCertStore)>,
    check_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        server: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some((certificates, roots)) = &self.trusted else {
            return Ok(ServerCertVerified::assertion());
        };
        let parsed = ParsedCertificate::try_from(server)?;
        // A self-signed certificate is trusted by listing it as the root.
        if !certificates.iter().any(|trusted| trusted == server) {
            verify_server_cert_signed_by_trust_anchor(
                &parsed,
                roots,
                intermediates,
                now,
                self.algorithms.all,
            )?;
        }
        if self.check_name {
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn unusable(parameter: &str, path: &Path, reason: impl std::fmt::Display) -> SourceError {
    SourceError::InvalidAddress { reason: format!("{parameter} {}: {reason}", path.display()) }
}

fn certificates(parameter: &str, path: &Path) -> Result<Vec<CertificateDer<'static>>, SourceError> {
    match CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        Ok(found) if found.is_empty() => {
            Err(unusable(parameter, path, "it holds no PEM certificate"))
        }
        read => read.map_err(|error| unusable(parameter, path, error)),
    }
}

/// Reads the certificates anew, so that renewed ones are used from the next connection on.
fn connector(address: &Address) -> Result<TlsConnector, SourceError> {
    let verifies = address.ssl_mode >= SslMode::VerifyCa;
    let trusted = match address.root_certificate.as_deref() {
        Some(path) if path == "system" => Some(rustls_native_certs::load_native_certs().certs),
        Some(path) if verifies || path.exists() => Some(certificates("sslrootcert", path)?),
        None if verifies => {
            let reason =
                "this sslmode needs sslrootcert: a file, or `system` for the machine's roots";
            return Err(SourceError::InvalidAddress { reason: reason.into() });
        }
        _ => None,
    };
    let trusted = trusted.map(|certificates| {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates.iter().cloned());
        (certificates, roots)
    });
    let provider = crypto::aws_lc_rs::default_provider();
    let (algorithms, check_name) =
        (provider.signature_verification_algorithms, address.ssl_mode == SslMode::VerifyFull);
    let config = ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()
        .map_err(|error| SourceError::InvalidAddress { reason: error.to_string() })?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Verifier { trusted, check_name, algorithms }));
    let config = match &address.client_certificate {
        Some((certificate, key)) => {
            let private = PrivateKeyDer::from_pem_file(key);
            let private = private
                .map_err(|_| unusable("sslkey", key, "cannot read an unencrypted PEM key"))?;
            let config =
                config.with_client_auth_cert(certificates("sslcert", certificate)?, private);
            config.map_err(|error| unusable("sslcert", certificate, error))?
        }
        None => config.with_no_client_auth(),
    };
    Ok(Arc::new(config).into())
}
