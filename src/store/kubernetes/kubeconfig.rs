//! Finding and merging kubeconfigs as kubectl does. No error quotes a value, since that may be a secret.
//! For the same reason none keeps a parser's error as its source.

use std::collections::{HashMap, HashSet};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::{env, fs};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::error::Cause;
use crate::store::backend::Fault;

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// Refuses a field of the kubeconfig by name.
pub(super) fn refuse(key: &str, why: impl std::fmt::Display) -> Fault {
    Fault::Refused(format!("the kubeconfig's `{key}` {why}").into())
}

fn unreadable(what: String, error: io::Error) -> Fault {
    Fault::Refused(Cause::new(format!("{what} cannot be read: {error}"), error))
}

/// A part of a kubeconfig. A field that is empty counts as missing.
#[derive(Clone, Default)]
pub(super) struct Section {
    pub(super) fields: Value,
    /// Where its relative paths start.
    pub(super) directory: PathBuf,
}

impl Section {
    fn typed<'a, T: Default>(&'a self, key: &str, cast: impl FnOnce(&'a Value) -> Option<T>) -> Result<T, Fault> {
        let value = Some(&self.fields[key]).filter(|value| !value.is_null());
        value.map_or(Some(T::default()), cast).ok_or_else(|| refuse(key, "has a value of the wrong type"))
    }

    pub(super) fn text(&self, key: &str) -> Result<&str, Fault> {
        self.typed(key, Value::as_str)
    }

    pub(super) fn flag(&self, key: &str) -> Result<bool, Fault> {
        self.typed(key, Value::as_bool)
    }

    pub(super) fn texts(&self, key: &str) -> Result<Vec<&str>, Fault> {
        self.typed(key, |list| list.as_array()?.iter().map(Value::as_str).collect())
    }

    pub(super) fn section(&self, key: &str) -> Result<Option<Self>, Fault> {
        self.typed(key, |fields| self.part(fields).map(Some))
    }

    pub(super) fn sections(&self, key: &str) -> Result<Vec<Self>, Fault> {
        self.typed(key, |list| list.as_array()?.iter().map(|fields| self.part(fields)).collect())
    }

    fn part(&self, fields: &Value) -> Option<Self> {
        fields.is_object().then(|| Self { fields: fields.clone(), directory: self.directory.clone() })
    }

    /// The contents of the file that `key` names.
    pub(super) fn file(&self, key: &str) -> Result<Option<Vec<u8>>, Fault> {
        let path = Some(self.text(key)?).filter(|path| !path.is_empty()).map(|path| self.directory.join(path));
        path.map(fs::read).transpose().map_err(|error| unreadable(format!("the kubeconfig's `{key}`"), error))
    }

    /// The contents of the file that `key` names, or of its twin in base64.
    pub(super) fn pem(&self, key: &str) -> Result<Option<Vec<u8>>, Fault> {
        let twin = format!("{key}-data");
        match self.text(&twin)?.replace(['\r', '\n'], "") {
            data if data.is_empty() => self.file(key),
            _ if !self.text(key)?.is_empty() => Err(refuse(&twin, format!("and `{key}` exclude each other"))),
            data => BASE64_STANDARD.decode(data).map(Some).map_err(|_| refuse(&twin, "is not base64")),
        }
    }
}

/// Where a store's cluster and user are described.
pub(super) enum Origin {
    Files { paths: Vec<PathBuf>, cluster: String, user: String },
    Pod { server: String },
}

impl Origin {
    /// Chooses the current context, or else the pod. `namespace` is set to theirs if it is empty.
    /// It also returns the cluster and the user, since a pipe can be read only once.
    pub(super) fn choose(named: Option<&Path>, namespace: &mut String) -> Result<(Self, [Section; 2]), Fault> {
        let paths = match (named, env::var_os("KUBECONFIG").filter(|list| !list.is_empty())) {
            (Some(path), _) => vec![path.into()],
            (None, Some(list)) => env::split_paths(&list).collect(),
            (None, None) => Vec::from_iter(env::home_dir().map(|home| home.join(".kube").join("config"))),
        };
        // This also drops a list's empty entries.
        let paths = Vec::from_iter(paths.into_iter().flat_map(std::path::absolute));
        let (merged, pod) = (Merged::read(&paths)?, Pod::find());
        let (origin, own, default) = match (&*merged.current, &pod) {
            ("", Some(pod)) if named.is_none() => {
                (Self::Pod { server: pod.server.clone() }, "".into(), &*pod.namespace)
            }
            ("", _) => {
                let lack = if named.is_none() { "this is no pod, and " } else { "" };
                return Err(Fault::Refused(
                    format!("{lack}no kubeconfig with a `current-context` is at {paths:?}").into(),
                ));
            }
            (name, _) => {
                let context = merged.entry("context", name)?;
                let (cluster, user) = (context.text("cluster")?.into(), context.text("user")?.into());
                (Self::Files { paths, cluster, user }, context.text("namespace")?.to_owned(), "default")
            }
        };
        if namespace.is_empty() {
            // To guess between two namespaces could give one holder in each.
            let kubectls = pod.as_ref().map(|pod| variable("POD_NAMESPACE").unwrap_or(pod.namespace.clone()));
            if let Some(other) = kubectls.filter(|other| own.is_empty() && other != default) {
                let cause = format!("the namespace could be {default:?}, or {other:?} as for kubectl in this pod");
                return Err(Fault::Refused(format!("{cause}; name it").into()));
            }
            *namespace = if own.is_empty() { default.into() } else { own };
        }
        origin.pick(&merged).map(|sections| (origin, sections))
    }

    /// The cluster and the user, as they are described now.
    pub(super) fn read(&self) -> Result<[Section; 2], Fault> {
        self.pick(&Merged::read(if let Self::Files { paths, .. } = self { paths } else { &[] })?)
    }

    fn pick(&self, merged: &Merged) -> Result<[Section; 2], Fault> {
        match self {
            Self::Files { cluster, user, .. } => {
                let user = if user.is_empty() { Section::default() } else { merged.entry("user", user)? };
                Ok([merged.entry("cluster", cluster)?, user])
            }
            Self::Pod { server } => {
                let sections =
                    [json!({ "server": server, "certificate-authority": "ca.crt" }), json!({ "tokenFile": "token" })];
                Ok(sections.map(|fields| Section { fields, directory: SERVICE_ACCOUNT.into() }))
            }
        }
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

struct Pod {
    server: String,
    namespace: String,
}

impl Pod {
    fn find() -> Option<Self> {
        let (host, port) = (variable("KUBERNETES_SERVICE_HOST")?, variable("KUBERNETES_SERVICE_PORT")?);
        let host = if host.contains(':') { format!("[{host}]") } else { host };
        let namespace = fs::read_to_string(Path::new(SERVICE_ACCOUNT).join("namespace")).ok()?.trim().into();
        Some(Self { server: format!("https://{host}:{port}"), namespace })
    }
}

/// Several kubeconfigs as one. The first to give a name or the current context decides.
#[derive(Default)]
struct Merged {
    current: String,
    entries: HashMap<(&'static str, String), Section>,
}

impl Merged {
    fn read(paths: &[PathBuf]) -> Result<Self, Fault> {
        let mut merged = Self::default();
        for path in paths {
            let unusable = |why: String| Fault::Refused(format!("the kubeconfig {path:?} {why}").into());
            let fields = match fs::read(path) {
                Ok(bytes) => parse(&bytes).ok_or_else(|| unusable("is malformed".into()))?,
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                Err(error) => return Err(unreadable(format!("the kubeconfig {path:?}"), error)),
            };
            let file = Section { fields, directory: path.parent().unwrap_or(path).into() };
            if merged.current.is_empty() {
                merged.current = file.text("current-context")?.into();
            }
            for kind in ["cluster", "context", "user"] {
                let mut names = HashSet::new();
                for entry in file.sections(&format!("{kind}s"))? {
                    let name = entry.text("name")?.to_owned();
                    if !names.insert(name.clone()) {
                        return Err(unusable(format!("has the {kind} {name:?} twice")));
                    }
                    merged.entries.entry((kind, name)).or_insert(entry.section(kind)?.unwrap_or_default());
                }
            }
        }
        Ok(merged)
    }

    fn entry(&self, kind: &'static str, name: &str) -> Result<Section, Fault> {
        let entry = self.entries.get(&(kind, name.into())).cloned();
        entry.ok_or_else(|| Fault::Refused(format!("the kubeconfig has no {kind} {name:?}").into()))
    }
}

fn parse(bytes: &[u8]) -> Option<Value> {
    let mut yaml: yaml_serde::Value = yaml_serde::from_slice(bytes).ok()?;
    yaml.apply_merge().ok()?;
    serde_json::to_value(yaml).ok().filter(|fields| fields.is_object() || fields.is_null())
}
