//! The windows and limits of the proxy's HTTP/2 connections.

const STREAM_WINDOW: u32 = 64 * 1024;
/// Bounds a connection's memory, and lets 64 streams stall before the others do.
const CONNECTION_WINDOW: u32 = 64 * STREAM_WINDOW;
/// h2 charges each small frame that waits against this. Streams take theirs at once, so it only has
/// to hold one burst.
const SMALL_FRAME_BUDGET: usize = 32 << 20;
const MAX_STREAMS: u32 = 1024;
const MAX_HEADER_BYTES: u32 = 256 * 1024;
/// How many streams are opened before a server has said how many it takes. RFC 9113 recommends that
/// servers take no fewer.
const ASSUMED_STREAMS: usize = 100;

/// For the connection from a client.
pub(super) fn server() -> h2::server::Builder {
    let mut builder = h2::server::Builder::new();
    builder
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_send_buffer_size(STREAM_WINDOW as usize)
        .data_frame_budget(SMALL_FRAME_BUDGET)
        .max_header_list_size(MAX_HEADER_BYTES)
        .max_concurrent_streams(MAX_STREAMS)
        // A client may cancel all its calls at once.
        .max_pending_accept_reset_streams(MAX_STREAMS as usize)
        // Which server will get a WebSocket is not known yet. If that one takes none over HTTP/2, the
        // client is told to use HTTP/1.1.
        .enable_connect_protocol();
    builder
}

/// For a connection to a server.
pub(super) fn client() -> h2::client::Builder {
    let mut builder = h2::client::Builder::new();
    builder
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_send_buffer_size(STREAM_WINDOW as usize)
        .data_frame_budget(SMALL_FRAME_BUDGET)
        .max_header_list_size(MAX_HEADER_BYTES)
        .initial_max_send_streams(ASSUMED_STREAMS)
        .enable_push(false);
    builder
}
