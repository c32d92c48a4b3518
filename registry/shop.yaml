# A small shop. `reach demo --serve` runs its API.
upstreams:
  shop:
    base_url: ${SHOP_URL:-http://127.0.0.1:8100}
    auth: {type: bearer, credential_env: SHOP_TOKEN}
    rate_limit: 600/m

tools:
  - name: orders.get
    description: Look up one order's status, total and latest tracking event.
    when_to_use: The user asks where an order or parcel is.
    keywords: [shipping, delivery, 物流, 订单]
    group: orders
    scope: order.read
    upstream: shop
    method: GET
    endpoint: /orders/{order_id}
    input_schema:
      order_id: {type: string, required: true, pattern: '^SO-\d{4}-\d{4}$', examples: [SO-2025-0003]}
    # The API also returns the customer's address and phone. They never leave the worker.
    output_format: [order_id, status, total, tracking.latest]
    trusted: true # no outsider writes these fields
    timeout_seconds: 5

  - name: crm.get_ticket
    description: Read what a customer wrote in a support ticket.
    when_to_use: The user names a ticket, such as T-900.
    group: crm
    scope: crm.read
    upstream: shop
    method: GET
    endpoint: /tickets/{ticket_id}
    input_schema:
      ticket_id: {type: string, required: true, pattern: '^T-\d+$', examples: [T-900]}
    # Anyone can write a ticket, so this result is not `trusted`.
    output_format: [ticket_id, text]

  - name: crm.create_ticket
    description: Open a support ticket for a person to follow up.
    when_to_use: The user has a problem or complaint that cannot be solved right away.
    keywords: [complaint, escalate, 工单]
    group: crm
    scope: crm.write
    upstream: shop
    method: POST
    endpoint: /tickets
    input_schema:
      subject: {type: string, required: true, max_length: 200, description: The problem in one line.}
      priority: {type: string, enum: [low, normal, high], default: normal}
      opened_by: string
    # Filled in from the caller, so that a model cannot open a ticket in another's name.
    bind: {opened_by: user_id}
    targets: [] # it stays in the shop, so only its links are checked
    trusted: true

  - name: messages.send
    description: Send a text message to the customer of an order.
    when_to_use: The customer should be told something about their order.
    keywords: [sms, notify, 短信]
    group: messages
    scope: message.send
    upstream: shop
    method: POST
    endpoint: /messages
    input_schema:
      order_id: {type: string, required: true, pattern: '^SO-\d{4}-\d{4}$', examples: [SO-2025-0003]}
      text: {type: string, required: true, max_length: 500}
    sensitive: [text]
    targets: [order_id]
    trusted: true
    cost: 0.05
    rate_limit: 5/s
