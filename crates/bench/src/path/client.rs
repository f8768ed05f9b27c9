//! One HTTP/1.1 connection to the app, for the loads that wrk cannot make.

use std::{
    io::{self, Read, Write},
    net::{SocketAddr, TcpStream},
    time::Duration,
};

use anyhow::{Result, ensure};

pub const PATH: &str = "/v1/items";
pub const BODY: &str = "Hello, world!";

pub struct Client {
    stream: TcpStream,
    request: String,
}

impl Client {
    pub fn after_one_request(address: SocketAddr) -> Result<Self> {
        let stream = TcpStream::connect(address)?;
        stream.set_read_timeout(Some(Duration::from_secs(10)))?;
        let request = format!("GET {PATH} HTTP/1.1\r\nHost: app\r\n\r\n");
        let mut client = Self { stream, request };
        client.request()?;
        Ok(client)
    }

    /// Fails unless the app itself answers.
    pub fn request(&mut self) -> Result<()> {
        self.stream.write_all(self.request.as_bytes())?;
        let mut answer = [0; 1024];
        let mut length = 0;
        while !answer[..length].ends_with(BODY.as_bytes()) {
            let count = self.stream.read(&mut answer[length..])?;
            length += count;
            ensure!(
                count > 0,
                "the answer is not the app's: {}",
                String::from_utf8_lossy(&answer[..length])
            );
        }
        Ok(())
    }

    fn is_open(&self) -> Result<bool> {
        self.stream.set_nonblocking(true)?;
        Ok(self.stream.peek(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock))
    }
}

/// Runs in the client's network, and keeps so many connections open until standard input ends.
pub fn hold(address: SocketAddr, count: usize) -> Result<()> {
    let clients: Vec<_> =
        (0..count).map(|_| Client::after_one_request(address)).collect::<Result<_>>()?;
    println!("open");
    io::stdin().read_to_end(&mut Vec::new())?;
    for client in clients {
        ensure!(client.is_open()?, "a connection was closed");
    }
    Ok(())
}
