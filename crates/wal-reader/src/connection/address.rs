//! Connection strings as libpq reads them: a URL or key=value pairs, completed from the PG*
//! variables and the password file. No error here quotes the string, which may hold a password.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use percent_encoding::percent_decode_str;
use secrecy::SecretString;

use crate::SourceError;

/// Each parameter, and the variable that stands in for it.
const PARAMETERS: [(&str, &str); 15] = [
    ("host", "PGHOST"),
    ("port", "PGPORT"),
    ("dbname", "PGDATABASE"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("passfile", "PGPASSFILE"),
    ("options", "PGOPTIONS"),
    ("application_name", "PGAPPNAME"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("sslmode", "PGSSLMODE"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
    // Accepted for the sake of shared strings. Each use decides for itself what it needs.
    ("target_session_attrs", "PGTARGETSESSIONATTRS"),
];
const ENCODING_ADVICE: &str =
    "In a URL, write @ / ? # % inside a password as %40 %2F %3F %23 %25, or use password_file";

type Parameters = BTreeMap<String, String>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Host {
    /// A host name, an IP address, or the directory of a Unix socket.
    pub(crate) name: String,
    pub(crate) port: u16,
}

impl Host {
    pub(crate) fn socket_path(&self) -> Option<PathBuf> {
        self.name
            .starts_with('/')
            .then(|| Path::new(&self.name).join(format!(".s.PGSQL.{}", self.port)))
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
    password: Option<SecretString>,
    password_file: Option<PathBuf>,
    passfile: Option<PathBuf>,
    pub(crate) options: Option<String>,
    pub(crate) application_name: String,
    pub(crate) connect_timeout: Duration,
    pub(crate) channel_binding: tokio_postgres::config::ChannelBinding,
    pub(crate) ssl_mode: SslMode,
    pub(crate) root_certificate: Option<PathBuf>,
    pub(crate) client_certificate: Option<(PathBuf, PathBuf)>,
}

fn invalid(reason: impl Into<String>) -> SourceError {
    SourceError::InvalidAddress { reason: reason.into() }
}

fn parse_url(rest: &str) -> Result<Parameters, SourceError> {
    let malformed = || invalid(format!("it is not a valid URL. {ENCODING_ADVICE}"));
    let decode = |text: &str| {
        percent_decode_str(text).decode_utf8().map(String::from).map_err(|_| malformed())
    };
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (authority, database) = rest.split_once('/').unwrap_or((rest, ""));
    let (login, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    // These mean that the end of a password was taken for something else.
    let is_known =
        |pair: &str| PARAMETERS.iter().any(|(key, _)| pair.split('=').next() == Some(key));
    if database.contains('@') || query.contains('@') && !query.split('&').all(is_known) {
        return Err(malformed());
    }
    let (mut names, mut ports) = (Vec::new(), Vec::new());
    for host in hosts.split(',') {
        let (name, port) = match host.strip_prefix('[') {
            Some(bracketed) => bracketed.split_once(']').ok_or_else(malformed)?,
            None => host.split_at(host.find(':').unwrap_or(host.len())),
        };
        names.push(decode(name)?);
        ports.push(port.trim_start_matches(':'));
    }
    let mut parameters = Parameters::from([
        ("host".into(), names.join(",")),
        ("port".into(), ports.join(",")),
        ("user".into(), decode(user)?),
        ("password".into(), decode(password)?),
        ("dbname".into(), decode(database)?),
    ]);
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        let (key, value) = pair.split_once('=').ok_or_else(malformed)?;
        parameters.insert(decode(key)?, decode(value)?);
    }
    Ok(parameters)
}

fn parse_pairs(mut text: &str) -> Result<Parameters, SourceError> {
    let malformed = || {
        invalid(
            "write postgres://user:password@host:port/database, or key=value pairs such as host=db user=app",
        )
    };
    let mut parameters = Parameters::new();
    while !text.trim().is_empty() {
        let (key, rest) = text.split_once('=').ok_or_else(malformed)?;
        let rest = rest.trim_start();
        let mut characters = rest.strip_prefix('\'').unwrap_or(rest).chars();
        let (quoted, mut value) = (rest.starts_with('\''), String::new());
        loop {
            match characters.next() {
                Some('\\') => value.extend(characters.next()),
                Some('\'') if quoted => break,
                Some(c) if quoted || !c.is_whitespace() => value.push(c),
                None if quoted => return Err(malformed()),
                _ => break,
            }
        }
        if !key.trim().chars().all(|c| c.is_ascii_lowercase() || c == '_') {
            return Err(malformed());
        }
        parameters.insert(key.trim().to_owned(), value);
        text = characters.as_str();
    }
    Ok(parameters)
}

fn without_password(text: &str, given: &Parameters) -> String {
    if given.get("password").is_none_or(String::is_empty) {
        return text.to_owned();
    }
    let pair = |(key, value): (&String, &String)| match value
        .contains(|c: char| c.is_whitespace() || "'\\".contains(c))
    {
        true => format!("{key}='{}'", value.replace('\\', "\\\\").replace('\'', "\\'")),
        false => format!("{key}={value}"),
    };
    Vec::from_iter(
        given.iter().filter(|(key, value)| *key != "password" && !value.is_empty()).map(pair),
    )
    .join(" ")
}

fn hosts(names: &str, ports: &str) -> Result<Vec<Host>, SourceError> {
    let (names, ports): (Vec<_>, Vec<_>) = (names.split(',').collect(), ports.split(',').collect());
    if ports.len() != 1 && ports.len() != names.len() {
        return Err(invalid("give one port, or one for each host"));
    }
    let host = |(name, port): (&&str, &&str)| {
        let port = if port.is_empty() { Ok(5432) } else { port.trim().parse() };
        let port =
            port.map_err(|_| invalid(format!("the port is not a number. {ENCODING_ADVICE}")))?;
        let default =
            ["/var/run/postgresql", "/tmp"].into_iter().find(|path| Path::new(path).is_dir());
        let name = if name.is_empty() { default.unwrap_or("localhost") } else { name.trim() };
        Ok(Host { name: name.to_owned(), port })
    };
    names.iter().zip(ports.iter().cycle()).map(host).collect()
}

fn choice<T: Copy>(
    parameter: &str,
    given: Option<String>,
    default: T,
    choices: &[(&str, T)],
) -> Result<T, SourceError> {
    let Some(given) = given else { return Ok(default) };
    let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(&given));
    found.map(|&(_, value)| value).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
        invalid(format!("{parameter} must be one of {}", names.join(", ")))
    })
}

impl Address {
    /// The first line of `password_file` overrides any other password, and is read at each login.
    pub fn parse(text: &str, password_file: Option<PathBuf>) -> Result<Address, SourceError> {
        Self::parse_in(text.trim(), password_file, |variable| std::env::var(variable).ok())
    }

    fn parse_in(
        text: &str,
        password_file: Option<PathBuf>,
        environment: impl Fn(&str) -> Option<String>,
    ) -> Result<Address, SourceError> {
        use SslMode::*;
        use tokio_postgres::config::ChannelBinding as Binding;
        let url = text.strip_prefix("postgres://").or_else(|| text.strip_prefix("postgresql://"));
        let given = url.map_or_else(|| parse_pairs(text), parse_url)?;
        if let Some(unknown) =
            given.keys().find(|key| PARAMETERS.iter().all(|(known, _)| known != key))
        {
            let known = PARAMETERS.map(|(known, _)| known).join(", ");
            return Err(invalid(format!("the parameter {unknown:?} is not one of {known}")));
        }
        let get = |key: &str| {
            let variable = PARAMETERS.iter().find(|(known, _)| *known == key)?.1;
            let explicit = given.get(key).filter(|value| !value.is_empty()).cloned();
            explicit.or_else(|| environment(variable)).filter(|value| !value.is_empty())
        };
        let file = |key: &str, default: &str| {
            let in_home = || Some(dirs::home_dir()?.join(default)).filter(|path| path.exists());
            get(key).map(PathBuf::from).or_else(in_home)
        };

        let user = get("user").or_else(|| environment("USER"));
        let user = user.ok_or_else(|| invalid("it names no user, and PGUSER is not set"))?;
        let seconds = get("connect_timeout").map_or(Ok(10), |seconds| seconds.parse::<u32>());
        let seconds =
            seconds.map_err(|_| invalid("connect_timeout must be a number of seconds"))?;
        let root_certificate = file("sslrootcert", ".postgresql/root.crt");
        let system_roots = root_certificate.as_deref() == Some(Path::new("system"));
        let modes = [
            ("disable", Disable),
            ("allow", Allow),
            ("prefer", Prefer),
            ("require", Require),
            ("verify-ca", VerifyCa),
            ("verify-full", VerifyFull),
        ];
        let ssl_mode = choice(
            "sslmode",
            get("sslmode"),
            if system_roots { VerifyFull } else { Prefer },
            &modes,
        )?;
        if system_roots && ssl_mode != VerifyFull {
            return Err(invalid("sslrootcert=system needs sslmode=verify-full"));
        }
        let bindings = [
            ("disable", Binding::Disable),
            ("prefer", Binding::Prefer),
            ("require", Binding::Require),
        ];
        let client_key = file("sslkey", ".postgresql/postgresql.key");
        let client_certificate = file("sslcert", ".postgresql/postgresql.crt");
        Ok(Address {
            shown: without_password(text, &given),
            hosts: hosts(&get("host").unwrap_or_default(), &get("port").unwrap_or_default())?,
            database: get("dbname").unwrap_or_else(|| user.clone()),
            user,
            password: get("password").map(SecretString::from),
            password_file,
            passfile: file("passfile", ".pgpass"),
            options: get("options"),
            application_name: get("application_name").unwrap_or_else(|| "waldelta".into()),
            connect_timeout: Duration::from_secs(if seconds == 0 {
                86_400
            } else {
                seconds.into()
            }),
            channel_binding: choice(
                "channel_binding",
                get("channel_binding"),
                Binding::Prefer,
                &bindings,
            )?,
            ssl_mode,
            root_certificate,
            client_certificate: client_certificate
                .map(|file| (file.clone(), client_key.unwrap_or(file))),
        })
    }

    pub(crate) fn password(&self, host: &Host) -> Result<Option<SecretString>, SourceError> {
        if let Some(file) = &self.password_file {
            let text =
                std::fs::read_to_string(file).map_err(|error| SourceError::LoginRefused {
                    host: host.to_string(),
                    reason: format!("cannot read {}: {error}", file.display()),
                    fix: "Check source.password_file",
                })?;
            return Ok(text.trim_start_matches('\u{feff}').lines().next().map(SecretString::from));
        }
        Ok(self.password.clone().or_else(|| self.password_from_passfile(host)))
    }

    fn password_from_passfile(&self, host: &Host) -> Option<SecretString> {
        use std::os::unix::fs::PermissionsExt;
        let path = self.passfile.as_ref()?;
        if std::fs::metadata(path).ok()?.permissions().mode() & 0o077 != 0 {
            tracing::warn!(file = %path.display(), "ignoring a password file that others can read: chmod 600 it");
            return None;
        }
        let port = host.port.to_string();
        let matches = |fields: &Vec<String>| {
            let is = |field: usize, value: &str| fields[field] == "*" || fields[field] == value;
            fields.len() >= 5
                && (is(0, &host.name) || host.socket_path().is_some() && is(0, "localhost"))
                && is(1, &port)
                && is(2, &self.database)
                && is(3, &self.user)
        };
        let text = std::fs::read_to_string(path).ok()?;
        Some(text.lines().map(passfile_fields).find(matches)?.swap_remove(4).into())
    }
}

fn passfile_fields(line: &str) -> Vec<String> {
    let (mut fields, mut field, mut characters) = (Vec::new(), String::new(), line.chars());
    while let Some(character) = characters.next() {
        match character {
            '\\' => field.extend(characters.next()),
            ':' => fields.push(std::mem::take(&mut field)),
            other => field.push(other),
        }
    }
    fields.push(field);
    fields
}

#[cfg(test)]
mod tests {
    use secrecy::ExposeSecret;

    use super::*;

    fn parse(text: &str) -> Result<String, String> {
        let environment = |variable: &str| (variable == "PGUSER").then(|| "env".to_owned());
        let address =
            Address::parse_in(text, None, environment).map_err(|error| error.to_string())?;
        let hosts: Vec<_> = address.hosts.iter().map(Host::to_string).collect();
        let password = address.password.as_ref().map_or("", |password| password.expose_secret());
        Ok(format!("{} {password} {} {}", address.user, hosts.join(","), address.database))
    }

    #[test]
    fn urls_and_pairs_are_read_as_libpq_reads_them() {
        let cases = [
            ("postgres://u:p%2F@w@a:1,b,[::1]:3/d", "u p/@w a:1,b:5432,::1:3 d"),
            ("postgresql://%2Frun/d?port=7", "env  /run:7 d"),
            ("host=a,b port = 9 password='x \\' y'", "env x ' y a:9,b:9 env"),
        ];
        for (text, expected) in cases {
            assert_eq!(parse(text).as_deref(), Ok(expected));
        }
    }

    #[test]
    fn no_refusal_repeats_the_password() {
        for text in [
            "postgres://u:hunter/2@h/d",
            "postgres://u:12/hunter@h/d",
            "postgres://u:1?hunter@h/d?sslmode=require",
            "postgres://u:1?hunter=2@h/d",
            "mysql://u:hunter@h/d?a=b",
            "password='hunter",
        ] {
            assert!(!parse(text).unwrap_err().contains("hunter"), "{text}");
        }
    }
}
