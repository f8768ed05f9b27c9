//! The door of a dashboard on someone's own machine: a link that works once, and then a cookie.
//!
//! A browser sends a host's cookies to all of its ports, which other users of the machine can
//! listen on. So the dashboard lies under a random path, and the cookie is for that path alone.

use std::{
    io,
    sync::atomic::{AtomicBool, Ordering},
};

use borough_api::Client;
use http::{HeaderMap, HeaderValue, StatusCode, header};
use ring::rand::{SecureRandom, SystemRandom};
use subtle::ConstantTimeEq;

use crate::{
    Visitor,
    problem::Problem,
    reply::{self, Reply},
};

const COOKIE: &str = "borough-session";
/// The page that the link leads to, with its key as the query.
pub const LINK_PAGE: &str = "open";

pub struct Local {
    client: Client,
    folder: Secret,
    key: Secret,
    session: Secret,
    set_cookie: HeaderValue,
    redeemed: AtomicBool,
}

struct Secret(String);

impl Local {
    pub fn new(client: Client) -> io::Result<Self> {
        let (folder, key, session) = (Secret::new()?, Secret::new()?, Secret::new()?);
        let cookie =
            format!("{COOKIE}={}; Path=/{}/; HttpOnly; SameSite=Strict", session.0, folder.0);
        let set_cookie = cookie.try_into().map_err(io::Error::other)?;
        Ok(Self { client, folder, key, session, set_cookie, redeemed: AtomicBool::new(false) })
    }

    pub fn link(&self) -> String {
        format!("/{}/{LINK_PAGE}?{}", self.folder.0, self.key.0)
    }

    /// What follows the random part of `path`.
    pub fn page_of<'a>(&self, path: &'a str) -> Option<&'a str> {
        let (folder, page) = path.strip_prefix('/')?.split_once('/')?;
        self.folder.is(folder).then_some(page)
    }

    pub fn redeem(&self, key: &str, headers: &HeaderMap) -> Result<Reply, Problem> {
        let is_first = self.key.is(key) && !self.redeemed.swap(true, Ordering::SeqCst);
        if !is_first {
            self.admit(headers)?;
        }
        let mut reply = reply::text(StatusCode::SEE_OTHER, "Opening the dashboard.");
        reply.headers_mut().insert(header::LOCATION, HeaderValue::from_static("./"));
        reply.headers_mut().insert(header::SET_COOKIE, self.set_cookie.clone());
        Ok(reply)
    }

    pub fn admit(&self, headers: &HeaderMap) -> Result<Visitor, Problem> {
        let lines = headers.get_all(header::COOKIE).iter();
        // Another program's cookie need not be ASCII.
        let lines: Vec<_> = lines.map(|line| String::from_utf8_lossy(line.as_bytes())).collect();
        let mut cookies = lines
            .iter()
            .flat_map(|line| line.split(';'))
            .filter_map(|it| it.trim().split_once('='));
        if cookies.any(|(name, value)| name == COOKIE && self.session.is(value)) {
            return Ok(Visitor { client: self.client.clone(), key: Vec::new() });
        }
        Err(Problem::new(
            StatusCode::UNAUTHORIZED,
            "This dashboard is locked",
            "Its link works once, and it answers only the browser that opened it. For a new link, run: borough dashboard",
        ))
    }
}

impl Secret {
    fn new() -> io::Result<Self> {
        let mut bytes = [0; 16];
        SystemRandom::new()
            .fill(&mut bytes)
            .map_err(|_| io::Error::other("the system gives no random numbers"))?;
        Ok(Self(data_encoding::BASE32_DNSSEC.encode(&bytes)))
    }

    fn is(&self, guess: &str) -> bool {
        self.0.as_bytes().ct_eq(guess.as_bytes()).into()
    }
}
