//! The in-process store. A store's contenders for one path already wait for their turn in memory, so
//! every attempt succeeds.

use std::cell::Cell;
use std::rc::Rc;

use super::backend::{Acquisition, Answer, Backend, Fault, Grant, Renewal};
use crate::time::Moment;

#[derive(Default)]
pub(super) struct Local {
    last_token: Cell<i64>,
}

struct LocalAcquisition {
    store: Rc<Local>,
    path: String,
}

impl Backend for Local {
    fn acquisition(self: Rc<Self>, path: &str) -> impl Acquisition {
        LocalAcquisition { store: self, path: path.into() }
    }
}

impl Acquisition for LocalAcquisition {
    async fn attempt(&mut self) -> Result<Answer, Fault> {
        let token = self.store.last_token.get() + 1;
        self.store.last_token.set(token);
        Ok(Answer::Granted(Grant { token, node: self.path.clone(), since: Moment::now() }))
    }

    async fn wait(&mut self) -> Result<(), Fault> {
        Ok(())
    }

    async fn renew(&mut self) -> Result<Renewal, Fault> {
        Ok(Renewal::Kept)
    }

    async fn release(&mut self) -> Result<Renewal, Fault> {
        Ok(Renewal::Kept)
    }
}
