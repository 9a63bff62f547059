//! Start-up of a [`Wire`]: SCRAM, md5 or a plain password.

use fallible_iterator::FallibleIterator;
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{self, ScramSha256};
use postgres_protocol::message::backend::Message;
use postgres_protocol::message::frontend;
use secrecy::{ExposeSecret, SecretString};
use tokio_postgres::config::ChannelBinding;

use super::{Server, Wire, tls::Channel};
use crate::SourceError;

pub(super) async fn start(
    server: &Server,
    channel: Channel,
    replication: bool,
) -> Result<Wire, SourceError> {
    let address = &server.address;
    let Channel { socket, binding, link } = channel;
    let mut wire = Wire::new(server.clone(), socket);
    wire.link = link;
    let parameters = [
        ("user", Some(address.user.as_str())),
        ("database", Some(&address.database)),
        ("application_name", Some(&address.application_name)),
        ("client_encoding", Some("UTF8")),
        ("options", address.options.as_deref()),
        ("replication", replication.then_some("database")),
    ];
    let parameters: Vec<_> =
        parameters.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
    wire.send(|buffer| frontend::startup_message(parameters, buffer)).await?;
    let binding = binding.filter(|_| address.channel_binding != ChannelBinding::Disable);
    authenticate(server, &mut wire, binding).await?;
    loop {
        match wire.receive().await? {
            Message::BackendKeyData(key) => {
                (wire.pid, wire.secret) = (key.process_id(), key.secret_key())
            }
            Message::ParameterStatus(status) if status.name()? == "server_encoding" => {
                wire.server_encoding = status.value()?.to_owned();
            }
            Message::ReadyForQuery(_) => return Ok(wire),
            _ => {}
        }
    }
}

async fn authenticate(
    server: &Server,
    wire: &mut Wire,
    binding: Option<Vec<u8>>,
) -> Result<(), SourceError> {
    let password = || -> Result<SecretString, SourceError> {
        let fix = "Give it in the URL, PGPASSWORD, ~/.pgpass or source.password_file";
        server
            .address
            .password(&server.host)?
            .ok_or_else(|| server.refused("it asks for a password", fix))
    };
    let request = wire.receive().await?;
    let offers_binding = match &request {
        Message::AuthenticationSasl(sasl) => {
            sasl.mechanisms().any(|name| Ok(name == sasl::SCRAM_SHA_256_PLUS))?
        }
        _ => false,
    };
    if server.address.channel_binding == ChannelBinding::Require
        && !(offers_binding && binding.is_some())
    {
        let fix = "channel_binding=require needs TLS and SCRAM authentication";
        return Err(server.refused("it did not offer channel binding", fix));
    }
    match request {
        Message::AuthenticationOk => return Ok(()),
        Message::AuthenticationCleartextPassword => {
            let password = password()?;
            wire.send(|buffer| {
                frontend::password_message(password.expose_secret().as_bytes(), buffer)
            })
            .await?;
        }
        Message::AuthenticationMd5Password(body) => {
            let hash = md5_hash(
                server.user().as_bytes(),
                password()?.expose_secret().as_bytes(),
                body.salt(),
            );
            wire.send(|buffer| frontend::password_message(hash.as_bytes(), buffer)).await?;
        }
        Message::AuthenticationSasl(_) => {
            let (mechanism, binding) = match binding {
                Some(data) if offers_binding => {
                    (sasl::SCRAM_SHA_256_PLUS, sasl::ChannelBinding::tls_server_end_point(data))
                }
                Some(_) => (sasl::SCRAM_SHA_256, sasl::ChannelBinding::unrequested()),
                None => (sasl::SCRAM_SHA_256, sasl::ChannelBinding::unsupported()),
            };
            let exchange = ScramSha256::new(password()?.expose_secret().as_bytes(), binding);
            scram(wire, mechanism, exchange).await?;
        }
        _ => {
            let fix = "Use scram-sha-256, md5, password, cert or peer in pg_hba.conf";
            return Err(server.refused("it asks for a method that waldelta lacks", fix));
        }
    }
    match wire.receive().await? {
        Message::AuthenticationOk => Ok(()),
        _ => Err(SourceError::Malformed("the login did not end")),
    }
}

async fn scram(
    wire: &mut Wire,
    mechanism: &str,
    mut exchange: ScramSha256,
) -> Result<(), SourceError> {
    wire.send(|buffer| frontend::sasl_initial_response(mechanism, exchange.message(), buffer))
        .await?;
    let Message::AuthenticationSaslContinue(challenge) = wire.receive().await? else {
        return Err(SourceError::Malformed("no SCRAM challenge"));
    };
    exchange.update(challenge.data())?;
    wire.send(|buffer| frontend::sasl_response(exchange.message(), buffer)).await?;
    let Message::AuthenticationSaslFinal(proof) = wire.receive().await? else {
        return Err(SourceError::Malformed("no SCRAM proof"));
    };
    Ok(exchange.finish(proof.data())?)
}
