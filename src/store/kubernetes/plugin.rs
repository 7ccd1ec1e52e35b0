//! Running a kubeconfig's credential plug-in. No error quotes its output, or keeps that of a parser.

use std::io::{IsTerminal, stdin};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::kubeconfig::{Section, refuse};
use crate::error::Cause;
use crate::store::backend::Fault;
use crate::time::Moment;

const V1: &str = "client.authentication.k8s.io/v1";
const V1_BETA: &str = "client.authentication.k8s.io/v1beta1";

#[derive(Clone, PartialEq)]
pub(super) struct Plugin {
    program: PathBuf,
    arguments: Vec<String>,
    variables: Vec<(String, String)>,
    /// The ExecCredential that it is given.
    request: Value,
}

pub(super) struct Credential {
    pub(super) token: String,
    /// A certificate and its key.
    pub(super) identity: Option<Vec<u8>>,
    /// When to ask for the next one.
    pub(super) due: Moment,
    pub(super) expires: Moment,
}

impl Plugin {
    pub(super) fn new(exec: &Section, cluster: &Section, authority: Option<&[u8]>) -> Result<Self, Fault> {
        let version = exec.text("apiVersion")?;
        if ![V1, V1_BETA].contains(&version) {
            return Err(refuse("exec", format!("must have the `apiVersion` {V1} or {V1_BETA}")));
        }
        let interactive = match exec.text("interactiveMode")? {
            "Never" => false,
            "IfAvailable" => stdin().is_terminal(),
            "" if version == V1_BETA => stdin().is_terminal(),
            "Always" if stdin().is_terminal() => true,
            _ => return Err(refuse("interactiveMode", "must be Never or IfAvailable, or at a terminal Always")),
        };
        let mut request =
            json!({ "apiVersion": version, "kind": "ExecCredential", "spec": { "interactive": interactive } });
        if exec.flag("provideClusterInfo")? {
            request["spec"]["cluster"] = describe(cluster, authority)?;
        }
        let program = match exec.text("command")? {
            path if path.contains(std::path::is_separator) => exec.directory.join(path),
            name => name.into(),
        };
        let variable = |entry: &Section| Ok((entry.text("name")?.into(), entry.text("value")?.into()));
        let variables = exec.sections("env")?.iter().map(variable).collect::<Result<_, _>>()?;
        Ok(Self { program, arguments: exec.texts("args")?.into_iter().map(String::from).collect(), variables, request })
    }

    /// Blocks until the plug-in ends.
    pub(super) fn run(&self) -> Result<Credential, Fault> {
        let name = format!("the credential plug-in {:?}", self.program);
        let failed = |why: &str| Fault::Login(format!("{name} {why}").into());
        let mut command = Command::new(&self.program);
        command
            .args(&self.arguments)
            .envs(self.variables.clone())
            .env("KUBERNETES_EXEC_INFO", self.request.to_string());
        command.stdin(if self.request["spec"]["interactive"] == true { Stdio::inherit() } else { Stdio::null() });
        let output = command.stderr(Stdio::inherit()).output();
        let output =
            output.map_err(|error| Fault::Login(Cause::new(format!("{name} did not start: {error}"), error)))?;
        if !output.status.success() {
            return Err(failed(&format!("ended with {}", output.status)));
        }
        let reply: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
        if ["apiVersion", "kind"].into_iter().any(|key| reply[key] != self.request[key]) {
            return Err(failed("printed no ExecCredential in JSON with the kubeconfig's `apiVersion`"));
        }
        let text = |key| reply["status"][key].as_str().unwrap_or_default();
        let identity = match (text("clientCertificateData"), text("clientKeyData")) {
            ("", "") if text("token").is_empty() => return Err(failed("gave neither a token nor a certificate")),
            ("", "") => None,
            (certificate, key) => Some(format!("{certificate}\n{key}").into()),
        };
        let life = match text("expirationTimestamp") {
            "" => Duration::MAX,
            end => {
                let end: Timestamp = end.parse().map_err(|_| failed("gave a malformed `expirationTimestamp`"))?;
                end.duration_since(Timestamp::now()).try_into().unwrap_or_default()
            }
        };
        // A credential that looks expired is still tried, since our clock may be wrong.
        let (now, life) = (Moment::now(), life.max(Duration::from_secs(2)));
        let due = now + (life - (life / 2).min(Duration::from_secs(60)));
        Ok(Credential { token: text("token").into(), identity, due, expires: now + life })
    }
}

/// What a plug-in may ask to be told about its cluster.
fn describe(cluster: &Section, authority: Option<&[u8]>) -> Result<Value, Fault> {
    let extensions = cluster.sections("extensions")?;
    let extension = extensions.iter().find(|entry| entry.fields["name"] == "client.authentication.k8s.io/exec");
    let mut told = json!({ "config": extension.map(|entry| &entry.fields["extension"]) });
    for key in ["server", "tls-server-name", "insecure-skip-tls-verify", "disable-compression"] {
        if !cluster.fields[key].is_null() {
            told[key] = cluster.fields[key].clone();
        }
    }
    if let Some(authority) = authority {
        told["certificate-authority-data"] = BASE64_STANDARD.encode(authority).into();
    }
    Ok(told)
}
