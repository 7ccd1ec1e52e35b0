//! Following one node: its data, or the names of its children.

use std::sync::Arc;

use super::observe::{Sight, Subject};
use crate::data::Stat;
use crate::error::Error;
use crate::queue::mzxid;
use crate::session::{ChildrenVersion, Link, Until};

#[derive(Clone)]
pub(crate) struct DataAt(pub(crate) Arc<str>);

impl Subject for DataAt {
    type Value = Option<(Vec<u8>, Stat)>;

    fn path(&self) -> &str {
        &self.0
    }

    async fn look(&self, link: &Link) -> Result<Sight<Self::Value>, Error> {
        let node = link.data(&self.0).await.map_err(|fault| fault.at("read", &self.0))?;
        let change = (self.0.to_string(), Until::DataDiffers(mzxid(&node)));
        Ok((node.map(|(data, stat)| (data, Stat::new(&stat))), vec![change]))
    }
}

#[derive(Clone)]
pub(crate) struct ChildrenAt(pub(crate) Arc<str>);

impl Subject for ChildrenAt {
    type Value = Vec<String>;

    fn path(&self) -> &str {
        &self.0
    }

    async fn look(&self, link: &Link) -> Result<Sight<Self::Value>, Error> {
        let (names, stat) = link.children(&self.0).await.map_err(|fault| fault.at("list", &self.0))?.unzip();
        let mut names = names.unwrap_or_default();
        names.sort_unstable();
        Ok((names, vec![(self.0.to_string(), Until::ChildrenDiffer(stat.as_ref().map(ChildrenVersion::of)))]))
    }
}
