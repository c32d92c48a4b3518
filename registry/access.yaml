# Who may call what. Anything that is not granted here is refused.
roles:
  support: {scopes: [order.read, order.refund, "crm.*", message.send]}

agents:
  support-bot:
    roles: [support]
    acts_for: ["*"]
    # A tool that changes something waits for a person, unless a line here covers the call.
    auto_approve:
      - crm.create_ticket
      - messages.send
      - {tool: orders.refund, when: {amount: {maximum: 20}}}
    # Small calls add up.
    budgets:
      - {tools: [orders.refund], of: amount, max: 100, per: day, each: user, then: approval}
      - {of: cost, max: 400, per: month}
  faq-bot:
    scopes: [order.read]

people:
  dana: {roles: [support]}
  root: {admin: true}
