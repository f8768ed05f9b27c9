mod client_id;
mod http1;
mod upstreams;
