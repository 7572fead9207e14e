//! Why a key of `rabbitmq.conf` has no counterpart.

/// The beginnings of keys, and the reason for them. The first that matches applies.
const REASONS: [(&str, &str); 24] = [
    ("mqtt. web_mqtt. stomp. web_stomp.", "MQTT and STOMP have no settings in Lockstep but their listeners"),
    ("stream.", "Lockstep's stream protocol needs no tuning"),
    ("consumer_timeout", "use a policy with consumer-timeout; there is no timeout by default"),
    ("vm_memory_high_watermark.relative", "memory_limit is a size, and 60% of the memory by default"),
    ("disk_free_limit.relative", "disk_free_limit is a size"),
    ("cluster_partition_handling", "a majority of the nodes always serves, and a minority never does"),
    ("cluster_formation.", "nodes find each other by `peers` or `join`"),
    (
        "cluster_name default_vhost default_queue_type default_permissions. default_user_tags. default_users.",
        "this belongs to the definitions, which `lockstep migrate` copies",
    ),
    (
        "default_policies. default_limits.",
        "policies and limits are set for each vhost, and `lockstep migrate` copies them",
    ),
    ("definitions.", "definitions are imported from one local file, at each start"),
    ("loopback_users", "guest can log in only from the loopback interface, and every other user from anywhere"),
    ("auth_mechanisms.", "PLAIN and AMQPLAIN are always offered, and EXTERNAL to a client with a certificate"),
    ("password_hashing_module", "new passwords are hashed with Argon2, and imported hashes keep working"),
    ("auth_ldap.queries.", "tags and permissions come from [[ldap.groups]]"),
    ("auth_oauth2.resource_servers. auth_oauth2.oauth_providers.", "Lockstep has one resource server and one provider"),
    (
        "auth_ldap.ssl_options. auth_http.ssl_options. auth_oauth2.https.",
        "the server is always verified, and only its authority can be set",
    ),
    ("auth_cache.", "only the time to live can be set, for a cache that auth_backends names"),
    ("ssl_options. management.ssl. management.listener.ssl_opts.", "TLS is version 1.2 or 1.3, with fixed options"),
    ("prometheus.", "metrics are served with a login at the HTTP addresses, and without one at metrics_addr"),
    ("log.", "Lockstep writes one log, to standard error"),
    ("heartbeat frame_max channel_max", "Lockstep's own value is fixed, and a client may ask for a lower one"),
    (
        "connection_max ranch_connection_max",
        "the limit on open files bounds connections, as do those of vhosts and users",
    ),
    (
        "raft. quorum_queue. classic_queue. queue_ mirroring_ mnesia_ metadata_store. message_store_",
        "it tunes RabbitMQ's queues or storage, and Lockstep has its own",
    ),
    (
        "distribution. net_ticktime erlang. hipe_ background_gc_ sysmon_handler. num_acceptors. vm_memory_ delegate_count",
        "it tunes the Erlang runtime",
    ),
];

pub(super) fn reason(key: &str) -> &'static str {
    let found = REASONS.iter().find(|(beginnings, _)| beginnings.split(' ').any(|it| key.starts_with(it)));
    found.map_or("Lockstep has no such setting", |(_, reason)| reason)
}
