//! How a client finds a node's API, and what both ends must agree on to use it.

/// The operator's token, in the data directory.
pub const API_KEY_FILE: &str = "api_key";
/// The API's address, in the data directory. A running node keeps it locked.
pub const API_ADDRESS_FILE: &str = "api_addr";
/// The certificate that the API has, in the data directory.
pub const API_CERTIFICATE_FILE: &str = "api_cert.pem";

/// With an org's id in this header, a gRPC call sees only that org, and never has an operator's rights.
pub const ORG_HEADER: &str = "surety-org";

/// With HTTP/2's defaults, a file would come in small frames and wait for each window.
pub const FRAME_BYTES: u32 = 1 << 20;
pub const WINDOW_BYTES: u32 = 4 << 20;

/// The token in an `authorization` header.
pub fn bearer(authorization: Option<&[u8]>) -> Option<&[u8]> {
    let (scheme, token) = authorization?.split_at_checked("bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"bearer ").then(|| token.trim_ascii())
}
