//! The doors for clients: gRPC and `/metrics`. They are thin, over [`ops`](crate::ops).

mod grpc;
mod metrics;
mod services;

use std::sync::Arc;

use subtle::ConstantTimeEq;

pub use self::{grpc::serve_grpc, metrics::serve_metrics};
use crate::{ledger::Caller, ops::Tokens};

/// Tells who a bearer token belongs to.
#[derive(Clone)]
pub struct Gate {
    api_key: Arc<str>,
    tokens: Arc<Tokens>,
}

impl Gate {
    pub fn new(api_key: &str, tokens: Arc<Tokens>) -> Self {
        Self { api_key: api_key.into(), tokens }
    }

    fn admit(&self, authorization: Option<&[u8]>) -> Option<Caller> {
        let token = surety_proto::door::bearer(authorization)?;
        if token.ct_eq(self.api_key.as_bytes()).into() {
            Some(Caller::Operator)
        } else {
            self.tokens.identify(token)
        }
    }
}
