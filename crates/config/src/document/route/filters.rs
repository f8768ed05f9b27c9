//! What a rule does to a request and its response.

use std::{collections::BTreeSet, num::NonZeroU16};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    MAX_LISTED,
    check::{each, ensure, under, within},
    matches::{check_field_name, check_header_value},
    references::{ExtensionRef, ServiceRef},
};
use crate::{
    client_id,
    document::Flaw,
    http_syntax::{MAX_PATH_BYTES, is_changeable_header, is_hostname, is_path},
};

const INCOMPATIBLE: &str = "it cannot be combined with an earlier filter";
const REDIRECT_STATUSES: [u32; 5] = [301, 302, 303, 307, 308];

/// Give the one field that `type` names.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a mapping")]
pub struct Filter {
    pub r#type: FilterType,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request_header_modifier: Option<HeaderModifier>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub response_header_modifier: Option<HeaderModifier>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request_mirror: Option<Mirror>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request_redirect: Option<Redirect>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub url_rewrite: Option<Rewrite>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub extension_ref: Option<ExtensionRef>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum FilterType {
    RequestHeaderModifier,
    ResponseHeaderModifier,
    RequestMirror,
    RequestRedirect,
    #[serde(rename = "URLRewrite")]
    UrlRewrite,
    ExtensionRef,
}

/// No header may be named twice.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a mapping")]
pub struct HeaderModifier {
    /// Each replaces the header's values.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = MAX_LISTED))]
    pub set: Vec<Header>,
    /// Each comes after the header's values.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = MAX_LISTED))]
    pub add: Vec<Header>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = MAX_LISTED))]
    pub remove: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a mapping")]
pub struct Header {
    pub name: String,
    pub value: String,
}

/// Sends a copy of the requests to another Service, and drops its responses.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a mapping")]
pub struct Mirror {
    pub backend_ref: ServiceRef,
    /// Of the requests. With neither this nor fraction, all are copied.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = 100))]
    pub percent: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fraction: Option<Fraction>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a mapping")]
pub struct Fraction {
    pub numerator: u32,
    /// The default is 100.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub denominator: Option<u32>,
}

/// Answers with a redirect. A part that is left out stays as in the request.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a mapping")]
pub struct Redirect {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scheme: Option<Scheme>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hostname: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path: Option<PathModifier>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub port: Option<NonZeroU16>,
    /// 301, 302, 303, 307 or 308. The default is 302.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status_code: Option<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Scheme {
    Http,
    Https,
}

/// Changes the `Host` and the path that the backend sees.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a mapping")]
pub struct Rewrite {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hostname: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path: Option<PathModifier>,
}

/// Give the one field that `type` names.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a mapping")]
pub struct PathModifier {
    pub r#type: PathModifierType,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replace_full_path: Option<String>,
    /// The rule must match by PathPrefix.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replace_prefix_match: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum PathModifierType {
    ReplaceFullPath,
    ReplacePrefixMatch,
}

/// What the checks of a list of filters need to know of its rule.
#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub(super) is_grpc: bool,
    pub(super) matches_by_prefix: bool,
    /// For a backend's filters, those of its rule.
    pub(super) earlier: &'a [Filter],
}

/// Whether the Gateway API's reason for a flaw with this text is `IncompatibleFilters`.
pub fn is_about_incompatible_filters(flaw: &str) -> bool {
    flaw.contains(INCOMPATIBLE)
}

pub(super) fn check_all(filters: &[Filter], context: Context) -> Result<(), Flaw> {
    let mut seen = Vec::new();
    let mut has_new_url = context.earlier.iter().any(Filter::changes_url);
    each("filters", filters, MAX_LISTED, |filter| {
        filter.check(context)?;
        let may_repeat =
            matches!(filter.r#type, FilterType::RequestMirror | FilterType::ExtensionRef);
        ensure(
            may_repeat || !seen.contains(&filter.r#type),
            "type",
            format!("{INCOMPATIBLE} of the same type"),
        )?;
        ensure(
            !(has_new_url && filter.changes_url()),
            "type",
            format!("{INCOMPATIBLE} that rewrites or redirects"),
        )?;
        seen.push(filter.r#type);
        has_new_url |= filter.changes_url();
        Ok(())
    })
}

impl Filter {
    fn changes_url(&self) -> bool {
        matches!(self.r#type, FilterType::RequestRedirect | FilterType::UrlRewrite)
    }

    fn check(&self, context: Context) -> Result<(), Flaw> {
        use FilterType as Type;
        ensure(
            !(context.is_grpc && self.changes_url()),
            "type",
            "a GRPCRoute can neither rewrite nor redirect",
        )?;
        let request = self.request_header_modifier.as_ref();
        let response = self.response_header_modifier.as_ref();
        check_union(
            self.r#type,
            &[
                (Type::RequestHeaderModifier, "requestHeaderModifier", request.is_some()),
                (Type::ResponseHeaderModifier, "responseHeaderModifier", response.is_some()),
                (Type::RequestMirror, "requestMirror", self.request_mirror.is_some()),
                (Type::RequestRedirect, "requestRedirect", self.request_redirect.is_some()),
                (Type::UrlRewrite, "urlRewrite", self.url_rewrite.is_some()),
                (Type::ExtensionRef, "extensionRef", self.extension_ref.is_some()),
            ],
        )?;
        within("requestHeaderModifier", request, HeaderModifier::check)?;
        within("requestHeaderModifier", request, HeaderModifier::check_names_no_caller)?;
        within("responseHeaderModifier", response, HeaderModifier::check)?;
        within("requestMirror", self.request_mirror.as_ref(), Mirror::check)?;
        within("requestRedirect", self.request_redirect.as_ref(), |redirect| {
            let is_redirect = REDIRECT_STATUSES.contains(&redirect.status());
            ensure(is_redirect, "statusCode", "use 301, 302, 303, 307 or 308")?;
            check_url(redirect.hostname.as_deref(), redirect.path.as_ref(), context)
        })?;
        within("urlRewrite", self.url_rewrite.as_ref(), |rewrite| {
            check_url(rewrite.hostname.as_deref(), rewrite.path.as_ref(), context)
        })
    }
}

/// Each of `fields` has the type that asks for it, its name, and whether it is given.
fn check_union<T: PartialEq>(chosen: T, fields: &[(T, &str, bool)]) -> Result<(), Flaw> {
    for (r#type, field, is_given) in fields {
        let is_wanted = *r#type == chosen;
        ensure(*is_given || !is_wanted, field, "`type` asks for this field")?;
        ensure(is_wanted || !is_given, field, "`type` asks for another field")?;
    }
    Ok(())
}

fn check_url(
    hostname: Option<&str>,
    path: Option<&PathModifier>,
    context: Context,
) -> Result<(), Flaw> {
    ensure(hostname.is_none_or(is_hostname), "hostname", "use a name in lower case, with no port")?;
    within("path", path, |path| path.check(context))
}

impl HeaderModifier {
    fn check(&self) -> Result<(), Flaw> {
        let mut seen = BTreeSet::new();
        let mut check_name = |name: &str| {
            check_field_name(name)?;
            if !is_changeable_header(name) {
                let problem = format!("a route cannot change {name}; for Host, use URLRewrite");
                return Err(Flaw::new(&[], problem));
            }
            if !seen.insert(name.to_ascii_lowercase()) {
                return Err(Flaw::new(&[], format!("the filter already changes {name}")));
            }
            Ok(())
        };
        for (field, headers) in [("set", &self.set), ("add", &self.add)] {
            each(field, headers, MAX_LISTED, |header| {
                check_name(&header.name).map_err(under("name"))?;
                check_header_value(&header.value).map_err(under("value"))
            })?;
        }
        each("remove", &self.remove, MAX_LISTED, |name| check_name(name))
    }

    fn check_names_no_caller(&self) -> Result<(), Flaw> {
        for (field, headers) in [("set", &self.set), ("add", &self.add)] {
            each(field, headers, MAX_LISTED, |Header { name, .. }| {
                ensure(
                    !client_id::is_header(name.as_bytes()),
                    "name",
                    format!("a route cannot set {name}; only the server's proxy names the caller"),
                )
            })?;
        }
        Ok(())
    }
}

impl Mirror {
    /// The share of the requests that is copied, as a numerator and a denominator.
    pub fn share(&self) -> (u32, u32) {
        match self.fraction {
            Some(Fraction { numerator, denominator }) => (numerator, denominator.unwrap_or(100)),
            None => (self.percent.unwrap_or(100), 100),
        }
    }

    fn check(&self) -> Result<(), Flaw> {
        self.backend_ref.check().map_err(under("backendRef"))?;
        let field = if self.fraction.is_some() { "fraction" } else { "percent" };
        let has_both = self.percent.is_some() && self.fraction.is_some();
        ensure(!has_both, field, "give percent or fraction, not both")?;
        let (numerator, denominator) = self.share();
        ensure(
            denominator > 0 && numerator <= denominator,
            field,
            "use a share from none of the requests to all of them",
        )
    }
}

impl Redirect {
    pub fn status(&self) -> u32 {
        self.status_code.unwrap_or(302)
    }
}

impl Scheme {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Http => "http",
            Self::Https => "https",
        }
    }
}

impl PathModifier {
    pub fn replacement(&self) -> &str {
        let given = self.replace_full_path.as_ref().or(self.replace_prefix_match.as_ref());
        given.map_or("", String::as_str)
    }

    pub fn is_for_prefix(&self) -> bool {
        self.r#type == PathModifierType::ReplacePrefixMatch
    }

    fn check(&self, context: Context) -> Result<(), Flaw> {
        use PathModifierType as Type;
        check_union(
            self.r#type,
            &[
                (Type::ReplaceFullPath, "replaceFullPath", self.replace_full_path.is_some()),
                (
                    Type::ReplacePrefixMatch,
                    "replacePrefixMatch",
                    self.replace_prefix_match.is_some(),
                ),
            ],
        )?;
        let field = if self.is_for_prefix() { "replacePrefixMatch" } else { "replaceFullPath" };
        ensure(
            context.matches_by_prefix || !self.is_for_prefix(),
            field,
            "each match of the rule must then be of the type PathPrefix",
        )?;
        ensure(
            self.replacement().is_empty() || is_path(self.replacement()),
            field,
            format!("use a path of up to {MAX_PATH_BYTES} bytes that starts with /, with no query"),
        )
    }
}
