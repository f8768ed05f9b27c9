mod http1;
mod upstreams;
