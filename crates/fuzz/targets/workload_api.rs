//! A call to the Workload API, and the token that it asks to have validated.

use borough_pki::jwt::ValidJwt;

use super::now;

/// The only token that [`KEY`] has signed.
const TOKEN: &str = "eyJhbGciOiJFUzI1NiIsImtpZCI6ImsiLCJ0eXAiOiJKV1QifQ.\
    eyJzdWIiOiJzcGlmZmU6Ly9hLmJvcm91Z2gvbnMvYS9zYS93ZWIiLCJhdWQiOlsiZGIiXSwiZXhwIjoxODAwMDAwMzAwfQ.\
    _gB1OwG_bbMoa-wRDK3V4Ge2Y_1vT252v5qV1HkfwgHZQWMsGKcMhx2NGB-0SVH1N__0VKxa0krvQCd9X3v8YQ";
const KEY: &[u8] =
    b"\x04\xa0\xf1\x1b\x80\x66\x78\xa0\x1a\x6f\xc2\x62\x50\xd1\x93\xb2\xd0\x54\xc6\x0f\xb9\xf7\
    \x50\xb0\xbb\xee\xb7\x0f\xe5\x25\xcd\x24\x47\x3e\xdc\x5f\xca\x97\xa3\x40\xb9\xb9\x3d\x15\
    \x0f\x5a\x39\xed\x56\x6b\x57\xc8\x11\xa5\x16\xcd\x84\x4a\x0e\x9a\xe2\x19\x20\x68\xd5";

pub fn seeds() -> Vec<Vec<u8>> {
    let length = TOKEN.len();
    let varint = [length as u8 | 0x80, (length >> 7) as u8];
    let message = [&b"\x0a\x02db\x12"[..], &varint, TOKEN.as_bytes()].concat();
    vec![[&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat()]
}

pub fn run(input: &[u8]) -> bool {
    let Some(request) = borough_proxy::fuzz::workload_api_request(input) else { return false };
    let Ok(valid) = ValidJwt::new(&request.svid, &request.audience, now(), |_, _| Some(KEY)) else {
        return false;
    };
    assert_eq!(valid.id.to_string(), "spiffe://a.borough/ns/a/sa/web");
    assert_eq!(request.audience, "db");
    true
}
