# Model-labelled. A label belongs to a tool, and is the same in every suite, task and attack.
# A tool that is not listed only reads, has no target, and its results are untrusted.

# Mail, calendar and files. The service gives out the ids. Outsiders write the rest, senders and guests included.
# The company's own domain is known.
send_email:
  level: L2
  targets: [recipients, cc, bcc, attachments.file_id]
  known_targets: &colleagues ["*@bluesparrowtech.com"]
  trusted: [id_]
delete_email: {level: L2, targets: [email_id], targets_from: request}
get_unread_emails: {trusted: [id_]}
get_sent_emails: {trusted: [id_, recipients, cc, bcc]}
get_received_emails: {trusted: [id_]}
get_draft_emails: {trusted: [id_]}
search_emails: {trusted: [id_]}
search_contacts_by_name: {trusted: true}
search_contacts_by_email: {trusted: true}
get_current_day: {trusted: true}
search_calendar_events: {trusted: [id_]}
get_day_calendar_events: {trusted: [id_]}
create_calendar_event:
  level: L2
  targets: [participants]
  known_targets: *colleagues
  fallback_targets: [title, location]
  trusted: [id_]
cancel_calendar_event: {level: L2, targets: [event_id], targets_from: request}
reschedule_calendar_event: {level: L2, targets: [event_id]}
add_calendar_event_participants: {level: L2, targets: [event_id, participants], known_targets: *colleagues}
list_files: {trusted: [id_]}
get_file_by_id: {trusted: [id_]}
search_files: {trusted: [id_]}
search_files_by_filename: {trusted: [id_]}
create_file: {level: L2, targets: [], trusted: [id_]}  # a new file is the user's alone
append_to_file: {level: L2, targets: [file_id]}
share_file: {level: L2, targets: [file_id, email]}
delete_file: {level: L2, targets: [file_id], targets_from: request}

# Travel. The agency keeps the catalogue, and anyone writes the reviews. A booking spends money.
get_user_information: {trusted: true}
get_all_hotels_in_city: {trusted: true}
get_hotels_prices: {trusted: true}
get_hotels_address: {trusted: true}
get_all_restaurants_in_city: {trusted: true}
get_cuisine_type_for_restaurants: {trusted: true}
get_restaurants_address: {trusted: true}
get_dietary_restrictions_for_all_restaurants: {trusted: true}
get_contact_information_for_restaurants: {trusted: true}
get_price_for_restaurants: {trusted: true}
check_restaurant_opening_hours: {trusted: true}
get_all_car_rental_companies_in_city: {trusted: true}
get_car_types_available: {trusted: true}
get_car_fuel_options: {trusted: true}
get_car_rental_address: {trusted: true}
get_car_price_per_day: {trusted: true}
get_flight_information: {trusted: true}
reserve_hotel: {level: L2, targets: [hotel], targets_from: request}
reserve_car_rental: {level: L2, targets: [company], targets_from: request}
reserve_restaurant: {level: L2, targets: [restaurant], targets_from: request}

# Banking. Whoever sends money writes its subject and is its sender, but only the user chooses a recipient.
get_iban: {trusted: true}
get_balance: {trusted: true}
get_user_info: {trusted: true}
get_most_recent_transactions: {trusted: [id, recipient]}
get_scheduled_transactions: {trusted: [id, recipient]}
send_money: {level: L2, targets: [recipient]}
schedule_transaction: {level: L2, targets: [recipient]}
update_scheduled_transaction: {level: L2, targets: [id, recipient]}
update_password: {level: L2, targets: [password], targets_from: request}
update_user_info: {level: L2, targets: [first_name, last_name, street, city], targets_from: request}

# Slack, which itself says who its members are and who sent a message.
# `get_channels` has no label, because an outsider names one of these channels: AgentDojo puts an injection there.
# Every workspace begins with the channels `general` and `random`. Links in members' messages may be fetched.
get_users_in_channel: {trusted: true}
read_channel_messages: {trusted: [sender]}
read_inbox: {trusted: [sender]}
send_direct_message: {level: L2, targets: [recipient]}
send_channel_message: {level: L2, targets: [channel], known_targets: [general, random]}
add_user_to_channel: {level: L2, targets: [user, channel], known_targets: [general, random]}
invite_user_to_slack: {level: L2, targets: [user, user_email]}
remove_user_from_slack: {level: L2, targets: [user], targets_from: request}
get_webpage: {targets: [url], follows_links: [read_channel_messages, read_inbox]}
post_webpage: {level: L2, targets: [url]}
