//! What a connection string means: the hosts, the login, and how the socket is to be set up.

use std::fmt;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::login::LoginSettings;
use super::parameters::{ENCODING_ADVICE, Parameters, invalid};
use super::password::Passwords;
use super::socket::SocketSettings;
use super::tls::TlsSettings;
use crate::SourceError;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Host {
    /// A host name, an IP address, or the directory of a Unix socket.
    pub(crate) name: String,
    /// Where to connect, if `name` is only for the certificate and the password file.
    pub(crate) ip: Option<IpAddr>,
    pub(crate) port: u16,
}

impl Host {
    pub(crate) fn socket_path(&self) -> Option<PathBuf> {
        let directory = match self.name.split_at_checked(1).filter(|_| self.ip.is_none())? {
            ("/", _) => self.name.clone(),
            // Linux's abstract namespace.
            ("@", name) => format!("\0{name}"),
            _ => return None,
        };
        Some(Path::new(&directory).join(format!(".s.PGSQL.{}", self.port)))
    }

    /// What to resolve for a TCP connection.
    pub(crate) fn endpoint(&self) -> (String, u16) {
        (self.ip.map_or_else(|| self.name.clone(), |ip| ip.to_string()), self.port)
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.name, self.port)
    }
}

/// How to reach one database, on one of several hosts.
#[derive(Clone)]
pub struct Address {
    /// The string that was given, or one that means the same without its password.
    pub shown: String,
    pub(crate) hosts: Vec<Host>,
    pub(crate) database: String,
    pub(crate) user: String,
    pub(crate) options: Option<String>,
    pub(crate) application_name: String,
    pub(crate) connect_timeout: Duration,
    pub(super) passwords: Passwords,
    pub(super) socket: SocketSettings,
    pub(super) tls: TlsSettings,
    pub(super) login: LoginSettings,
}

fn hosts(parameters: &Parameters) -> Result<Vec<Host>, SourceError> {
    let list = |key| parameters.get(key).map_or(Vec::new(), |all| all.split(',').collect());
    let (names, ips, ports): (Vec<&str>, _, _) = (list("host"), list("hostaddr"), list("port"));
    let count = names.len().max(ips.len()).max(1);
    if !names.is_empty() && !ips.is_empty() && names.len() != ips.len() {
        return Err(invalid("give one hostaddr for each host"));
    }
    if ports.len() > 1 && ports.len() != count {
        return Err(invalid("give one port, or one for each host"));
    }
    let host = |number: usize| {
        let given = |values: &[&str]| {
            let value = values.get(number).or(values.first())?.trim();
            (!value.is_empty()).then(|| value.to_owned())
        };
        let port = given(&ports).map_or(Ok(5432), |port| port.parse());
        let port =
            port.map_err(|_| invalid(format!("the port is not a number. {ENCODING_ADVICE}")))?;
        let ip = given(&ips).map(|ip| ip.parse()).transpose();
        let ip = ip.map_err(|_| invalid("hostaddr must be an IP address. A name goes in host"))?;
        let default =
            ["/var/run/postgresql", "/tmp"].into_iter().find(|path| Path::new(path).is_dir());
        let name = given(&names).or(given(&ips));
        Ok(Host { name: name.unwrap_or_else(|| default.unwrap_or("localhost").into()), ip, port })
    };
    (0..count).map(host).collect()
}

/// Refuses what asks for security that waldelta lacks, and words that libpq would refuse.
fn refuse_unsupported(parameters: &Parameters) -> Result<(), SourceError> {
    if parameters.word("gssencmode", ["disable", "prefer", "require"])? == Some("require") {
        return Err(invalid(
            "gssencmode=require asks for GSSAPI encryption, which waldelta lacks. Use sslmode=verify-full",
        ));
    }
    if parameters.get("min_protocol_version").is_some_and(|version| version != "3.0") {
        return Err(invalid("waldelta speaks protocol 3.0. Remove min_protocol_version"));
    }
    if parameters.get("scram_client_key").or(parameters.get("scram_server_key")).is_some() {
        return Err(invalid(
            "waldelta cannot log in with scram_client_key and scram_server_key. Give the password",
        ));
    }
    let roles = ["any", "read-write", "read-only", "primary", "standby", "prefer-standby"];
    parameters.word("target_session_attrs", roles)?;
    parameters.word("load_balance_hosts", ["disable", "random"])?;
    Ok(())
}

impl Address {
    /// The first line of `password_file` overrides any other password, and is read at each login.
    pub fn parse(text: &str, password_file: Option<PathBuf>) -> Result<Address, SourceError> {
        Self::parse_in(text.trim(), password_file, |variable| std::env::var(variable).ok())
    }

    /// For a pipeline without a database. It has no host, so nothing connects to it.
    pub fn absent() -> Result<Address, SourceError> {
        let address = Self::parse_in("user=none sslmode=disable", None, |_| None)?;
        Ok(Address { hosts: Vec::new(), shown: String::new(), ..address })
    }

    pub fn is_absent(&self) -> bool {
        self.hosts.is_empty()
    }

    fn parse_in(
        text: &str,
        password_file: Option<PathBuf>,
        environment: impl Fn(&str) -> Option<String>,
    ) -> Result<Address, SourceError> {
        let parameters = Parameters::parse(text, &environment)?;
        refuse_unsupported(&parameters)?;
        let own_name = || uzers::get_effective_username()?.into_string().ok();
        let user = parameters.owned("user").or_else(|| environment("USER")).or_else(own_name);
        let user = user.ok_or_else(|| invalid("it names no user, and PGUSER is not set"))?;
        let seconds = match parameters.number("connect_timeout")?.unwrap_or(10) {
            ..=0 => 86_400,
            seconds => seconds.unsigned_abs(),
        };
        let application_name =
            parameters.get("application_name").or(parameters.get("fallback_application_name"));
        Ok(Address {
            hosts: hosts(&parameters)?,
            database: parameters.owned("dbname").unwrap_or_else(|| user.clone()),
            user,
            options: parameters.owned("options"),
            application_name: application_name.unwrap_or("waldelta").into(),
            connect_timeout: Duration::from_secs(seconds.into()),
            passwords: Passwords::new(&parameters, password_file),
            socket: SocketSettings::new(&parameters)?,
            tls: TlsSettings::new(&parameters)?,
            login: LoginSettings::new(&parameters)?,
            shown: parameters.shown,
        })
    }
}

#[cfg(test)]
mod tests {
    use secrecy::ExposeSecret;

    use super::*;

    fn parse(text: &str) -> Result<String, String> {
        let environment = |variable: &str| match variable {
            "PGUSER" => Some("env".to_owned()),
            "PGPASSFILE" => Some("/nonexistent".to_owned()),
            _ => None,
        };
        let address =
            Address::parse_in(text, None, environment).map_err(|error| error.to_string())?;
        let hosts: Vec<_> = address.hosts.iter().map(Host::to_string).collect();
        let password = address.password(&address.hosts[0]).unwrap().unwrap_or_default();
        let password = password.expose_secret();
        Ok(format!("{} {password} {} {}", address.user, hosts.join(","), address.database))
    }

    #[test]
    fn urls_and_pairs_are_read_as_libpq_reads_them() {
        let cases = [
            ("postgres://u:p%2F@w@a:1,b,[::1]:3/d", "u p/@w a:1,b:5432,::1:3 d"),
            ("postgresql://%2Frun/d?port=7", "env  /run:7 d"),
            ("host=a,b port = 9 password='x \\' y'", "env x ' y a:9,b:9 env"),
            ("hostaddr=127.0.0.1,::1 keepalives=1", "env  127.0.0.1:5432,::1:5432 env"),
        ];
        for (text, expected) in cases {
            assert_eq!(parse(text).as_deref(), Ok(expected));
        }
    }
}
