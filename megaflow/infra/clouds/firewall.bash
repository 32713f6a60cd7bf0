# Keeps the containers on Docker's default bridge from this machine, from each other and from what is closed.
# It takes the arrays opened, closed_hosts, closed_networks and closed_ports. If it cannot do all of it, it fails.
set -euo pipefail
fail() { echo "the firewall is not up: $*" >&2; exit 1; }

bridge=$(docker network inspect bridge --format '{{index .Options "com.docker.network.bridge.name"}}') &&
    [[ $bridge ]] || fail "no Docker engine with a default bridge answers"

for name in "${closed_hosts[@]}"; do
    getent ahosts "$name" >/dev/null || fail "$name has no address"
    closed_networks+=($(getent ahostsv4 "$name" | cut -d' ' -f1 | sort -u || true))
done

# Docker gives containers the resolvers of one of these files. Alibaba's are in a closed range.
resolvers=$(awk '$1 == "nameserver" && $2 ~ /^[0-9.]+$/ { print $2 }' \
    <(cat /etc/resolv.conf /run/systemd/resolve/resolv.conf 2>/dev/null) | sort -u)

# Without this, what goes from one container to another never meets iptables.
[[ -d /proc/sys/net/bridge ]] || modprobe br_netfilter || fail "the kernel has no br_netfilter"
for setting in /proc/sys/net/bridge/bridge-nf-{call-iptables,call-ip6tables,filter-vlan-tagged}; do
    echo 1 >"$setting"
done

ipv4() {
    echo "-m conntrack --ctstate ESTABLISHED,RELATED --ctdir REPLY -j RETURN"
    for entry in "${opened[@]}"; do
        [[ ${entry#*:} ]] || { echo "-d ${entry%:} -j RETURN"; continue; }
        for protocol in tcp udp; do echo "-d ${entry%:*} -p $protocol --dport ${entry#*:} -j RETURN"; done
    done
    echo "-o $bridge -j DROP"
    for resolver in $resolvers; do
        echo "-d $resolver -p udp --dport 53 -j RETURN"
        echo "-d $resolver -p tcp --dport 53 -j RETURN"
    done
    echo "-m addrtype ! --dst-type UNICAST -j DROP"
    for network in "${closed_networks[@]}"; do echo "-d $network -j DROP"; done
    for port in "${closed_ports[@]}"; do echo "-p tcp --dport $port -j DROP"; done
}

# The mangle table comes before Docker's own rules, and Docker never writes to it. A restore is one atomic change.
load() {
    local rules
    rules=$(sed 's/^/-A MEGAFLOW /')
    printf '*mangle\n:MEGAFLOW - [0:0]\n%s\nCOMMIT\n' "$rules" | "$1-restore" --wait --noflush || return
    for chain in INPUT FORWARD; do
        "$1" --wait -t mangle -C $chain -i "$bridge" -j MEGAFLOW 2>/dev/null ||
            "$1" --wait -t mangle -I $chain -i "$bridge" -j MEGAFLOW || return
    done
}

ipv4 | load iptables || fail "iptables did not take the rules"
# A VPC's IPv6 addresses look like any others, so all of IPv6 is closed.
if [[ -d /proc/sys/net/ipv6 ]]; then
    echo "-j DROP" | load ip6tables || fail "ip6tables did not take the rules"
fi
