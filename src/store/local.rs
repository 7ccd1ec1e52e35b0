//! The in-process store. Taking turns in memory is all the exclusion that it needs.

use std::cell::Cell;
use std::rc::Rc;

use super::backend::{Backend, Claim, Fault, Grant, Renewal};
use crate::time::Moment;

#[derive(Default)]
pub(super) struct Local {
    last_token: Cell<i64>,
}

struct LocalClaim {
    store: Rc<Local>,
    path: String,
}

impl Backend for Local {
    fn claim(self: Rc<Self>, path: &str) -> impl Claim {
        LocalClaim { store: self, path: path.into() }
    }
}

impl Claim for LocalClaim {
    async fn attempt(&mut self) -> Result<Option<Grant>, Fault> {
        let token = self.store.last_token.get() + 1;
        self.store.last_token.set(token);
        Ok(Some(Grant { token, node: self.path.clone(), since: Moment::now() }))
    }

    async fn wait(&mut self) -> Result<(), Fault> {
        Ok(())
    }

    async fn renew(&mut self) -> Result<Renewal, Fault> {
        Ok(Renewal::Kept)
    }

    async fn release(&mut self) -> Result<(), Fault> {
        Ok(())
    }
}
