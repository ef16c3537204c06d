//! Where an origin may send the node. It must not be able to aim it at its neighbours, or to strip TLS.

use std::{collections::BTreeSet, net::IpAddr};

use parking_lot::Mutex;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use url::{Host, Url};

fn is_local(address: IpAddr) -> bool {
    let address = address.to_canonical();
    address.is_loopback()
        || address.is_unspecified()
        || match address {
            IpAddr::V4(address) => address.is_private() || address.is_link_local(),
            IpAddr::V6(address) => address.is_unique_local() || address.is_unicast_link_local(),
        }
}

/// It is also the resolver, since only a name's addresses tell whether it is local.
#[derive(Default)]
pub struct Redirects {
    strangers: Mutex<BTreeSet<String>>,
}

impl Redirects {
    pub fn allow(&self, origin: &Url, from: &Url, to: &Url) -> bool {
        let is_secure = to.scheme() == "https" || (to.scheme() == "http" && from.scheme() == "http");
        is_secure
            && match to.host() {
                host if host == origin.host() => true,
                Some(Host::Ipv4(address)) => !is_local(address.into()),
                Some(Host::Ipv6(address)) => !is_local(address.into()),
                Some(Host::Domain(name)) => {
                    self.strangers.lock().insert(name.to_owned());
                    // A proxy would resolve these itself: all under localhost, with or without the final dot.
                    name.trim_end_matches('.').rsplit('.').next() != Some("localhost")
                }
                None => false,
            }
    }
}

impl Resolve for Redirects {
    fn resolve(&self, name: Name) -> Resolving {
        let is_stranger = self.strangers.lock().contains(name.as_str());
        Box::pin(async move {
            let found: Vec<_> = tokio::net::lookup_host((name.as_str(), 0)).await?.collect();
            if is_stranger && found.iter().any(|address| is_local(address.ip())) {
                return Err("it redirects to a name with a local address".into());
            }
            Ok(Box::new(found.into_iter()) as Addrs)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_redirect_keeps_tls_and_stays_off_the_local_network() {
        let may = |from: &str, to: &str| {
            let from = from.parse().unwrap();
            Redirects::default().allow(&from, &from, &to.parse().unwrap())
        };
        assert!(
            may("https://hub.example/a", "https://cdn.example/b")
                && may("http://10.0.0.2/a", "http://10.0.0.2:81/b")
        );
        for to in [
            "http://cdn.example/",
            "https://10.0.0.2/",
            "https://[::ffff:127.0.0.1]/",
            "https://localhost/",
            "https://localhost./",
            "https://cdn.localhost/",
            "file:///a",
        ] {
            assert!(!may("https://hub.example/a", to), "{to}");
        }
    }

    #[tokio::test]
    async fn a_name_with_a_local_address_is_refused_once_a_redirect_has_led_to_it() {
        let (redirects, origin) = (Redirects::default(), "https://hub.example/".parse().unwrap());
        assert!(redirects.resolve("localhost".parse().unwrap()).await.is_ok());
        redirects.allow(&origin, &origin, &"https://localhost/".parse().unwrap());
        assert!(redirects.resolve("localhost".parse().unwrap()).await.is_err());
    }
}
